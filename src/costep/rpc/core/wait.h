#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <mutex>

#include "costep/base/deadline.h"
#include "costep/rpc/options.h"

namespace costep::rpc::detail {

using costep::detail::Clock;

/// The moment at which `limit` runs out: never, if it is zero or enormous.
inline Clock::time_point after(Seconds limit) {
  if (limit.count() == 0 || limit.count() > 1e9) {
    return Clock::time_point::max();
  }
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(limit);
}

inline costep::detail::Deadline start_up_deadline(const AgentOptions& options) {
  return {std::chrono::ceil<std::chrono::milliseconds>(
              std::min(options.init_timeout, Seconds(1e9))),
          options.interrupt};
}

/// Waits until `ready()`, and returns false if `deadline` comes first. The
/// interrupt hook may take the GIL, so it is called without the lock.
template <class Ready>
bool wait_until(std::condition_variable& changed,
                std::unique_lock<std::mutex>& lock, Clock::time_point deadline,
                const Interrupt* interrupt, Ready ready) {
  constexpr auto kPollEvery = costep::detail::Deadline::kSlice;
  while (!ready()) {
    const auto now = Clock::now();
    if (now >= deadline) {
      return false;
    }
    if (!changed.wait_until(lock, std::min(deadline, now + kPollEvery),
                            ready) &&
        interrupt != nullptr && *interrupt) {
      lock.unlock();
      (*interrupt)();
      lock.lock();
    }
  }
  return true;
}

}  // namespace costep::rpc::detail
