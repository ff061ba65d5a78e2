#include "costep/rpc/core/pool.h"

#include <ATen/Parallel.h>

#include <system_error>
#include <utility>

namespace costep::rpc::detail {

thread_local Pool* Pool::current_ = nullptr;
thread_local Pool::Queue* Pool::current_queue_ = nullptr;

Pool::Pool(int quota, std::function<void(const Task&)> run_thread)
    : quota_(quota), run_thread_(std::move(run_thread)) {}

bool Pool::runs_this_thread() const { return current_ == this; }

void Pool::post(Lane lane, Task task) {
  Lock lock(mutex_);
  if (joined_) {
    lock.unlock();
    task();
    return;
  }
  ++unfinished_;
  Queue& queue = lanes_[lane.key()];
  queue.waiting.push_back(std::move(task));
  admit(queue);
  summon(lock);
}

void Pool::admit(Queue& queue) {
  if (queue.waiting.empty()) {
    queue.extra = 0;
  } else if (queue.admitted < quota_ + queue.extra) {
    ++queue.admitted;
    queue.moved = true;
    ready_.emplace_back(&queue, std::move(queue.waiting.front()));
    queue.waiting.pop_front();
  }
}

void Pool::relieve() {
  Lock lock(mutex_);
  for (auto& [key, queue] : lanes_) {
    if (key >> 8 == Lane::kCallback && !queue.waiting.empty() &&
        !std::exchange(queue.moved, false)) {
      queue.extra = std::max(queue.admitted + 1 - quota_, 0);
      admit(queue);
    }
  }
  summon(lock);
}

// Releases the lock. One thread is summoned at a time, and it summons the next
// if tasks remain, so a burst of short tasks wakes few threads.
void Pool::summon(Lock& lock) {
  if (ready_.empty() || std::exchange(summoned_, true)) {
    lock.unlock();
  } else if (!sleepers_.empty()) {
    // The last to sleep has the warmest cache.
    Sleeper* sleeper = sleepers_.back();
    sleepers_.pop_back();
    sleeper->woken = true;
    lock.unlock();
    sleeper->wakeup.notify_one();
  } else {
    try {
      threads_.emplace_back(
          [this] { run_thread_ ? run_thread_([this] { work(); }) : work(); });
    } catch (const std::system_error&) {
      // The system allows no more threads: the task waits for a running one.
      summoned_ = false;
    }
    lock.unlock();
  }
}

void Pool::work() {
  current_ = this;
  at::init_num_threads();  // Or the BLAS would ignore set_num_threads here.
  Lock lock(mutex_);
  Sleeper& self = beds_.emplace_back();
  summoned_ = false;
  while (!joined_) {
    if (ready_.empty()) {
      sleepers_.push_back(&self);
      self.wakeup.wait(lock, [&] { return self.woken || joined_; });
      self.woken = false;
      summoned_ = false;
      continue;
    }
    auto [queue, task] = std::move(ready_.front());
    ready_.pop_front();
    summon(lock);
    current_queue_ = queue;
    task();
    task = nullptr;  // Its captures may take the GIL as they die.
    lock.lock();
    --queue->admitted;
    admit(*queue);
    if (--unfinished_ == 0) {
      idle_.notify_all();
    }
  }
}

bool Pool::wait_idle(Clock::time_point deadline, const Interrupt* interrupt) {
  Lock lock(mutex_);
  return wait_until(idle_, lock, deadline, interrupt,
                    [&] { return unfinished_ == 0; });
}

void Pool::join() {
  Lock lock(mutex_);
  const Interrupt unstick = [this] { relieve(); };  // The ticks have ended.
  wait_until(idle_, lock, Clock::time_point::max(), &unstick,
             [&] { return unfinished_ == 0; });
  joined_ = true;
  for (Sleeper& sleeper : beds_) {
    sleeper.wakeup.notify_one();
  }
  auto threads = std::exchange(threads_, {});
  lock.unlock();
  for (std::thread& thread : threads) {
    thread.join();
  }
}

Pool::StepAside::StepAside(bool needed) : pool_(needed ? current_ : nullptr) {
  if (pool_ != nullptr) {
    Lock lock(pool_->mutex_);
    --current_queue_->admitted;
    pool_->admit(*current_queue_);
    pool_->summon(lock);
  }
}

Pool::StepAside::~StepAside() {
  if (pool_ != nullptr) {
    const Lock lock(pool_->mutex_);
    ++current_queue_->admitted;
  }
}

}  // namespace costep::rpc::detail
