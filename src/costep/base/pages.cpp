#include "costep/base/pages.h"

#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include <cstdlib>

namespace costep::detail {

c10::DataPtr allocate_pages(std::size_t bytes) {
  constexpr std::size_t kHugePage = 2 << 20;
  void* data = nullptr;
  // PyTorch's allocator also words the error if there is no memory.
  if (bytes < kHugePage || posix_memalign(&data, kHugePage, bytes) != 0) {
    return c10::GetCPUAllocator()->allocate(bytes);
  }
  madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  return {data, data, std::free, c10::kCPU};
}

}  // namespace costep::detail
