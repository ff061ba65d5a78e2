#include "costep/comm/local/futex.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <ctime>

namespace costep::detail {

// std::atomic::wait works only within a process, and has no timeout.

void Futex::wake() {
  if (sleepers_ > 0) {
    ++wakes_;
    syscall(SYS_futex, &wakes_, FUTEX_WAKE, INT_MAX);
  }
}

void Futex::sleep(std::uint32_t seen) {
  const timespec slice{0, std::chrono::nanoseconds(Deadline::kSlice).count()};
  syscall(SYS_futex, &wakes_, FUTEX_WAIT, seen, &slice);
}

}  // namespace costep::detail
