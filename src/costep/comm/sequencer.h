#pragma once

#include <c10/util/FunctionRef.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>

#include "costep/base/owned_thread.h"

namespace costep::detail {

/// Runs a group's calls one at a time, in the order they were made.
///
/// It is a ticket lock: a call draws a number when it is made, and has the
/// *turn* when all earlier numbers have been served. A blocking call waits for
/// its turn on its own thread. A *job*, which is an asynchronous call, waits in
/// a queue and runs on a thread kept for jobs.
class Sequencer : public std::enable_shared_from_this<Sequencer> {
 public:
  /// Whether the calling thread has the turn.
  bool held_here() const {
    return holder_.load(std::memory_order_relaxed) ==
           std::this_thread::get_id();
  }

  /// Waits for the turn, and calls `meanwhile`, which must not throw, once a
  /// slice.
  void take(c10::function_ref<void()> meanwhile);
  void give_back();

  /// If the caller has the turn, lets all calls made so far go first, and then
  /// takes it again. A job's callback needs this to wait for a later job.
  void pass();

  /// Runs `job` in its turn, and destroys it after the turn.
  void enqueue(std::function<void()> job);

  /// Whether all calls have ended, and `thread` alone has made them.
  bool waits_for(std::thread::id thread);

  /// Ends the thread. No job may be left.
  void stop();

 private:
  struct Job {
    std::uint64_t ticket;
    std::function<void()> run;
  };

  bool job_is_next() const {
    return !jobs_.empty() && jobs_.front().ticket == serving_;
  }
  std::uint64_t issue();
  void run_next_job(std::unique_lock<std::mutex>& lock);
  void serve();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::uint64_t issued_ = 0;
  std::uint64_t serving_ = 0;
  std::thread::id sole_caller_;  // none once there has been a second
  std::deque<Job> jobs_;
  bool stopping_ = false;
  std::atomic<std::thread::id> holder_;
  OwnedThread thread_;
};

}  // namespace costep::detail
