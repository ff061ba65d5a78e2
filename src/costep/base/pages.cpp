#include "costep/base/pages.h"

#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include <cstdlib>
#include <memory>

namespace costep::detail {

constexpr std::size_t kHugePage = 2 << 20;

void ask_for_huge_pages(void* start, std::size_t bytes) {
  if (std::align(kHugePage, kHugePage, start, bytes) != nullptr) {
    madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
}

c10::DataPtr allocate_pages(std::size_t bytes) {
  void* data = nullptr;
  // PyTorch's allocator also words the error if there is no memory.
  if (bytes < kHugePage || posix_memalign(&data, kHugePage, bytes) != 0) {
    return c10::GetCPUAllocator()->allocate(bytes);
  }
  ask_for_huge_pages(data, bytes);
  return {data, data, std::free, c10::kCPU};
}

}  // namespace costep::detail
