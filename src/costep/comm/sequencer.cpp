#include "costep/comm/sequencer.h"

#include "costep/base/deadline.h"

namespace costep::detail {

std::uint64_t Sequencer::issue() {
  const std::thread::id caller = std::this_thread::get_id();
  sole_caller_ =
      issued_ == 0 || caller == sole_caller_ ? caller : std::thread::id();
  return issued_++;
}

bool Sequencer::waits_for(std::thread::id thread) {
  const std::lock_guard lock(mutex_);
  return serving_ == issued_ && sole_caller_ == thread;
}

void Sequencer::take(c10::function_ref<void()> meanwhile) {
  std::unique_lock lock(mutex_);
  const std::uint64_t ticket = issue();
  while (serving_ != ticket) {
    if (!changed_.wait_for(lock, Deadline::kSlice,
                           [&] { return serving_ == ticket; })) {
      lock.unlock();
      meanwhile();
      lock.lock();
    }
  }
  holder_.store(std::this_thread::get_id(), std::memory_order_relaxed);
}

void Sequencer::give_back() {
  holder_.store({}, std::memory_order_relaxed);
  std::unique_lock lock(mutex_);
  if (++serving_ != issued_) {
    lock.unlock();
    changed_.notify_all();
  }
}

void Sequencer::enqueue(std::function<void()> job) {
  {
    const std::lock_guard lock(mutex_);
    if (!thread_.started()) {
      thread_.start([self = shared_from_this()] { self->serve(); });
    }
    jobs_.push_back({issue(), std::move(job)});
  }
  changed_.notify_all();
}

void Sequencer::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void Sequencer::pass() {
  if (!held_here()) {
    return;
  }
  give_back();
  std::unique_lock lock(mutex_);
  // The caller may be the very thread that runs the jobs.
  for (const std::uint64_t ticket = issued_++; serving_ != ticket;) {
    changed_.wait(lock, [&] { return serving_ == ticket || job_is_next(); });
    if (job_is_next()) {
      run_next_job(lock);
    }
  }
  holder_.store(std::this_thread::get_id(), std::memory_order_relaxed);
}

void Sequencer::run_next_job(std::unique_lock<std::mutex>& lock) {
  std::function<void()> job = std::move(jobs_.front().run);
  jobs_.pop_front();
  lock.unlock();
  holder_.store(std::this_thread::get_id(), std::memory_order_relaxed);
  job();
  give_back();
  job = nullptr;
  lock.lock();
}

void Sequencer::serve() {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    if (job_is_next()) {
      run_next_job(lock);
    } else {
      changed_.wait(lock);
    }
  }
}

}  // namespace costep::detail
