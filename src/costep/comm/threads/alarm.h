#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "costep/error.h"

namespace costep::detail {

/// Lets one thread end the waits of others, in whichever group: those of a
/// job's thread ranks, or of an elastic rank whose epoch has ended.
class Alarm {
 public:
  /// The first reason is kept.
  void sound(const std::string& reason) {
    const std::lock_guard lock(mutex_);
    if (!reason_) {
      reason_ = reason;
    }
  }

  bool has_sounded() {
    const std::lock_guard lock(mutex_);
    return reason_.has_value();
  }

  /// A hook that throws a CommError once `alarm` has sounded, and otherwise
  /// calls `next`.
  static Interrupt watch(std::shared_ptr<Alarm> alarm, Interrupt next) {
    return [alarm = std::move(alarm), next = std::move(next)] {
      if (const std::lock_guard lock(alarm->mutex_); alarm->reason_) {
        throw CommError(*alarm->reason_);
      }
      if (next) {
        next();
      }
    };
  }

 private:
  std::mutex mutex_;
  std::optional<std::string> reason_;
};

}  // namespace costep::detail
