#pragma once

#include <cstddef>

namespace costep::kernels {

/// A memcpy that neither reads the destination into the cache nor leaves it
/// there, which halves the traffic for memory that is cold and stays so.
void copy_past_cache(void* to, const void* from, std::size_t bytes);

}  // namespace costep::kernels
