#pragma once

#include <c10/core/Allocator.h>

namespace costep::detail {

/// Asks the kernel to use huge pages wherever a whole one fits in the range.
void ask_for_huge_pages(void* start, std::size_t bytes);

/// CPU memory that is about to be filled. Faulting it in by small pages would
/// take longer than the copy into it, so a large piece lies on huge ones.
c10::DataPtr allocate_pages(std::size_t bytes);

}  // namespace costep::detail
