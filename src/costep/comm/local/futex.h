#pragma once

#include <sched.h>

#include <atomic>
#include <cstdint>

#include "costep/base/deadline.h"

namespace costep::detail {

/// Where ranks sleep until another changes shared memory. It lives in that
/// memory, and starts as zeros.
///
/// A waiter counts itself and then looks; a waker makes its change and then
/// looks at the count. All four are sequentially consistent, so one of the two
/// sees the other, and waking costs no system call while nobody sleeps.
class Futex {
 public:
  void wake();

  /// How long an eager wait goes on before it sleeps.
  struct Patience {
    int spins = 400;
    std::chrono::microseconds yielding{1000};

    /// For one of `ranks`. If they outnumber the cores, a spin holds up a peer.
    /// If they outnumber the quota, yielding spends the time that a peer needs.
    static Patience among(int ranks);
  };

  /// Waits until `ready`, for a slice at most, and returns whether it is. An
  /// `eager` wait spins and yields first, since waking from sleep is slower
  /// than most collectives.
  template <class Ready>
  bool wait(const Ready& ready, bool eager, const Patience& patience) {
    if (eager) {
      for (int spin = patience.spins; spin > 0; --spin) {
        if (ready()) {
          return true;
        }
        relax();
      }
      for (const auto end = Clock::now() + patience.yielding;
           Clock::now() < end;) {
        if (ready()) {
          return true;
        }
        sched_yield();
      }
    }
    ++sleepers_;
    const std::uint32_t seen = wakes_;
    if (!ready()) {
      sleep(seen);
    }
    --sleepers_;
    return ready();
  }

 private:
  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  void sleep(std::uint32_t seen);

  std::atomic<std::uint32_t> wakes_;
  std::atomic<std::uint32_t> sleepers_;
};

}  // namespace costep::detail
