#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <vector>

#include "costep/comm/watch/meter.h"

namespace costep::detail {

/// The state behind a Work.
class Completion {
 public:
  using Callback = std::function<void(const std::exception_ptr&)>;

  explicit Completion(Interrupt interrupt) : interrupt_(std::move(interrupt)) {}

  /// If set, a waiter calls this instead of sleeping. It advances the call, and
  /// returns within a slice.
  std::function<void(const Completion&)> help;

  /// If set, a waiter calls this first, to get out of the call's way.
  std::function<void()> make_way;

  /// If set before the end, whoever learns of a good end calls this, to put its
  /// stream behind the call's.
  std::function<void()> join;

  /// If set, a wait is a hold of this meter's, for the call with that number.
  std::shared_ptr<Meter> meter;
  std::atomic<std::int64_t> call = 0;
  bool is_message = false;

  bool done() const { return done_.load(std::memory_order_acquire); }
  int source() const { return source_; }

  void finish(std::exception_ptr error, int source = -1);
  void then(Callback callback);

  /// Returns false if `limit` passes first; zero is no limit.
  bool wait(std::chrono::milliseconds limit);

 private:
  Interrupt interrupt_;
  std::mutex mutex_;
  std::condition_variable finished_;
  std::vector<Callback> callbacks_;
  std::exception_ptr error_;
  int source_ = -1;
  std::atomic<bool> done_ = false;
};

}  // namespace costep::detail
