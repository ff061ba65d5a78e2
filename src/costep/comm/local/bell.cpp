#include "costep/comm/local/bell.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <ctime>

namespace costep::detail {

// std::atomic::wait works only within a process, and has no timeout.

void Bell::ring() {
  if (sleepers_ > 0) {
    ++rings_;
    syscall(SYS_futex, &rings_, FUTEX_WAKE, INT_MAX);
  }
}

void Bell::sleep(std::uint32_t seen) {
  const timespec slice{0, std::chrono::nanoseconds(Deadline::kSlice).count()};
  syscall(SYS_futex, &rings_, FUTEX_WAIT, seen, &slice);
}

}  // namespace costep::detail
