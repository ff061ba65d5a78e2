#pragma once

#include <atomic>
#include <thread>
#include <utility>

#include "costep/base/cores.h"
#include "costep/rpc/core/wait.h"

namespace costep::rpc::detail {

/// Looks out for an event for a moment before a thread sleeps on it, since to
/// wake an idle core takes longer than a small call's work.
///
/// It yields between looks. A thread that yields to one that computes, though,
/// loses a whole time slice, where a sleeper would be woken at once. So after
/// such a loss it stays off for many times as long. Any thread may use it.
class Spinner {
 public:
  /// Whether `ready()` came true.
  bool spin(const auto& ready) {
    Clock::time_point now = Clock::now();
    if (now < off_until_.load()) {
      return false;
    }
    for (const auto end = now + moment_; !ready();) {
      if (now >= end) {
        return false;
      }
      std::this_thread::yield();
      const Clock::time_point before = std::exchange(now, Clock::now());
      if (const Clock::duration lost = now - before; lost > kSlowYield) {
        off_until_ = now + std::min<Clock::duration>(50 * lost, kLongestOff);
      }
    }
    return true;
  }

 private:
  static constexpr std::chrono::milliseconds kSlowYield{1};
  static constexpr std::chrono::seconds kLongestOff{1};

  // Under a quota, even a spin on an idle core is paid for.
  const std::chrono::microseconds moment_{
      costep::detail::cpu_quota() < std::thread::hardware_concurrency() ? 30
                                                                        : 300};
  std::atomic<Clock::time_point> off_until_{};
};

}  // namespace costep::rpc::detail
