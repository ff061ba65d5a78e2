#pragma once

#include <memory>
#include <mutex>
#include <string>

#include "costep/base/deadline.h"
#include "costep/error.h"

namespace costep::detail {

/// Ends the waits of all the thread ranks of a job, in whichever group.
class Alarm {
 public:
  /// The first reason is kept.
  void sound(const std::string& reason) {
    const std::lock_guard lock(mutex_);
    if (reason_.empty()) {
      reason_ = reason;
    }
  }

  /// A hook that throws a CommError once `alarm` has sounded, and otherwise
  /// calls `next`.
  static Interrupt watch(std::shared_ptr<Alarm> alarm, Interrupt next) {
    return [alarm = std::move(alarm), next = std::move(next)] {
      if (const std::lock_guard lock(alarm->mutex_); !alarm->reason_.empty()) {
        throw CommError(alarm->reason_);
      }
      if (next) {
        next();
      }
    };
  }

 private:
  std::mutex mutex_;
  std::string reason_;
};

}  // namespace costep::detail
