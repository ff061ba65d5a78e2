#include "costep/comm/turns.h"

#include "costep/comm/deadline.h"

namespace costep::detail {

void Turns::take(c10::function_ref<void()> meanwhile) {
  std::unique_lock lock(mutex_);
  const std::uint64_t ticket = issued_++;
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

void Turns::give_back() {
  holder_.store({}, std::memory_order_relaxed);
  std::unique_lock lock(mutex_);
  if (++serving_ != issued_) {
    lock.unlock();
    changed_.notify_all();
  }
}

void Turns::enqueue(std::function<void()> job) {
  {
    const std::lock_guard lock(mutex_);
    if (!thread_.started()) {
      thread_.start([self = shared_from_this()] { self->serve(); });
    }
    jobs_.push_back({issued_++, std::move(job)});
  }
  changed_.notify_all();
}

void Turns::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void Turns::serve() {
  while (true) {
    std::function<void()> job;
    {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] {
        return stopping_ ||
               (!jobs_.empty() && jobs_.front().ticket == serving_);
      });
      if (stopping_) {
        return;
      }
      job = std::move(jobs_.front().run);
      jobs_.pop_front();
    }
    holder_.store(std::this_thread::get_id(), std::memory_order_relaxed);
    job();
    give_back();
  }
}

}  // namespace costep::detail
