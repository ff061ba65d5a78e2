#include "costep/comm/local/futex.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <ctime>
#include <thread>

#include "costep/base/cores.h"

namespace costep::detail {

Futex::Patience Futex::Patience::among(int ranks) {
  Patience patience;
  // The machine's cores and not the caller's affinity: launchers often bind
  // each rank to a core of its own.
  if (ranks > static_cast<int>(std::thread::hardware_concurrency())) {
    patience.spins = 0;
  }
  if (ranks > cpu_quota()) {
    patience.yielding = std::chrono::microseconds(20);
  }
  return patience;
}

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
