#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <unordered_map>

#include "costep/rpc/core/wait.h"

namespace costep::rpc::detail {

/// Keeps a worker's optimizer steps apart from the code that reads its weights.
/// Any number of either kind may be inside, but never both kinds. It is one for
/// the worker, since no one can tell which weights a function will read.
///
/// A waiting step holds new readers back, but not for good, and not those of a
/// context that is already inside: a reader may be waiting for them. The longer
/// the step has waited the longer they do, so they cannot starve it.
class WeightsLock {
 public:
  /// Lets this thread read while it lives. Make it without the GIL.
  class Reading {
   public:
    Reading(WeightsLock& weights_lock, uint64_t context);
    Reading(const Reading&) = delete;
    Reading& operator=(const Reading&) = delete;
    ~Reading();

   private:
    friend class WeightsLock;

    WeightsLock& weights_lock_;
    uint64_t context_;
    Reading* outer_;
  };

  /// Lets this thread write while it lives. Throws a TimeoutError after
  /// `limit`.
  class Writing {
   public:
    Writing(WeightsLock& weights_lock, Seconds limit);
    Writing(const Writing&) = delete;
    Writing& operator=(const Writing&) = delete;
    ~Writing();

   private:
    WeightsLock& weights_lock_;
  };

  /// Suspends this thread's readings, so that it can wait for a step.
  class Pause {
   public:
    Pause();
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;
    ~Pause();

   private:
    Reading* innermost_;
  };

 private:
  void enter(uint64_t context);
  void leave(uint64_t context);

  static thread_local Reading* readings_of_thread_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::unordered_map<uint64_t, int> readers_;  // By context.
  int writers_ = 0;
  int waiting_writers_ = 0;
  Clock::time_point waiting_since_;
};

}  // namespace costep::rpc::detail
