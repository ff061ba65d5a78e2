#pragma once

#include <chrono>

#include "costep/error.h"

namespace costep::detail {

using Clock = std::chrono::steady_clock;

/// The limit of one wait. A timeout of zero means no limit.
class Deadline {
 public:
  /// `interrupt` may be empty, and must outlive the deadline.
  Deadline(std::chrono::milliseconds timeout, const Interrupt& interrupt)
      : timeout_(timeout), interrupt_(&interrupt) {}
  Deadline(std::chrono::milliseconds, Interrupt&&) = delete;

  /// A *slice*: how long a wait sleeps at most between calls of expired().
  static constexpr std::chrono::milliseconds kSlice{20};

  Clock::duration elapsed() const { return Clock::now() - start_; }

  /// The timeout in seconds, for messages.
  double seconds() const {
    return std::chrono::duration<double>(timeout_).count();
  }

  /// Whether the time is up. Runs the interrupt hook, once a slice.
  bool expired() {
    const Clock::time_point now = Clock::now();
    if (*interrupt_ && now - polled_ >= kSlice) {
      polled_ = now;
      (*interrupt_)();
    }
    return timeout_.count() > 0 &&
           std::chrono::duration_cast<std::chrono::milliseconds>(
               now - start_) >= timeout_;
  }

 private:
  std::chrono::milliseconds timeout_;
  const Interrupt* interrupt_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point polled_ = start_;
};

}  // namespace costep::detail
