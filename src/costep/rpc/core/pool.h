#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <vector>

#include "costep/rpc/core/wait.h"

namespace costep::rpc::detail {

/// Tasks that share a quota of threads.
struct Lane {
  enum Kind : uint8_t { kUser, kBuiltin, kCallback };

  Kind kind;
  uint8_t depth;

  uint16_t key() const { return kind << 8 | depth; }
};

/// Runs tasks on threads that it starts as they are needed.
///
/// Each lane starts its tasks in order, and runs a quota of them at once. A
/// task waits only for calls that are one level deeper, and those have a lane
/// of their own. So nested calls cannot deadlock, however a task blocks, and
/// yet a flood of calls cannot start a flood of threads.
///
/// Callbacks are the exception: one may wait for another of its own lane. So a
/// lane of them that has stalled gets a thread more, until its queue is empty.
class Pool {
 public:
  using Task = std::function<void()>;

  /// `run_thread`, if given, runs each thread's main function.
  Pool(int quota, std::function<void(const Task&)> run_thread);
  ~Pool() { join(); }

  /// `task` must not throw. After `join` it runs at once, on this thread.
  void post(Lane lane, Task task);

  /// Widens each lane of callbacks that has not moved since the last call.
  void relieve();

  /// Waits until no task is queued or running, or returns false at `deadline`.
  bool wait_idle(Clock::time_point deadline,
                 const Interrupt* interrupt = nullptr);

  /// Runs the remaining tasks and ends the threads.
  void join();

  bool runs_this_thread() const;

  /// While one lives, the task on this thread, if any, is outside its quota.
  class StepAside {
   public:
    explicit StepAside(bool needed);
    StepAside(const StepAside&) = delete;
    StepAside& operator=(const StepAside&) = delete;
    ~StepAside();

   private:
    Pool* pool_;
  };

 private:
  struct Queue {
    int admitted = 0;
    int extra = 0;  // Beyond the quota.
    bool moved = false;
    std::deque<Task> waiting;
  };
  struct Sleeper {
    std::condition_variable wakeup;
    bool woken = false;
  };
  using Lock = std::unique_lock<std::mutex>;

  void work();
  void admit(Queue& queue);
  void summon(Lock& lock);

  static thread_local Pool* current_;
  static thread_local Queue* current_queue_;

  const int quota_;
  const std::function<void(const Task&)> run_thread_;
  std::mutex mutex_;
  std::condition_variable idle_;
  std::unordered_map<uint16_t, Queue> lanes_;
  std::deque<std::pair<Queue*, Task>> ready_;
  size_t unfinished_ = 0;
  bool summoned_ = false;  // A thread is on its way to ready_.
  bool joined_ = false;
  std::deque<Sleeper> beds_;  // One for each thread.
  std::vector<Sleeper*> sleepers_;
  std::vector<std::thread> threads_;
};

}  // namespace costep::rpc::detail
