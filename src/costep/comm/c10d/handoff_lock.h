#pragma once

#include <atomic>
#include <thread>

#include "costep/base/deadline.h"

namespace costep::detail {

/// Lets Python's thread ranks return from a collective one at a time.
///
/// They finish together and then all want the GIL, where the losers sleep, and
/// waking costs more than the call did. So a rank first spins for this lock,
/// which its holder releases in its next collective. It is only a hint: a rank
/// that has waited for as long as a wake-up takes goes on without it.
class HandoffLock {
 public:
  void unlock() {
    std::thread::id self = std::this_thread::get_id();
    holder_.compare_exchange_strong(self, {});
  }

  void lock() {
    constexpr std::chrono::microseconds kPatience{20};
    for (const auto end = Clock::now() + kPatience; Clock::now() < end;) {
      std::thread::id nobody;
      if (holder_ == nobody &&
          holder_.compare_exchange_strong(nobody, std::this_thread::get_id())) {
        return;
      }
    }
    holder_ = std::this_thread::get_id();
  }

 private:
  std::atomic<std::thread::id> holder_;
};

}  // namespace costep::detail
