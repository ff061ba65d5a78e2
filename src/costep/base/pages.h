#pragma once

#include <c10/core/Allocator.h>

namespace costep::detail {

/// CPU memory that is about to be filled. Faulting it in by small pages would
/// take longer than the copy into it, so a large piece lies on huge ones.
c10::DataPtr allocate_pages(std::size_t bytes);

}  // namespace costep::detail
