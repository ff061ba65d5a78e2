#include "costep/comm/work.h"

#include <thread>

#include "costep/comm/completion.h"
#include "costep/error.h"

namespace costep {

bool Work::done() const { return !completion_ || completion_->done(); }

void Work::wait() const {
  if (completion_) {
    completion_->wait({});
  }
}

bool Work::wait_for(std::chrono::milliseconds limit) const {
  return !completion_ ||
         ((limit.count() > 0 || done()) && completion_->wait(limit));
}

void Work::then(std::function<void(const std::exception_ptr&)> callback) const {
  if (completion_) {
    completion_->then(std::move(callback));
  } else {
    callback(nullptr);
  }
}

int Work::source() const {
  if (!completion_ || !done() || completion_->source() < 0) {
    detail::refuse("only a finished receive has a source");
  }
  return completion_->source();
}

namespace detail {

void Completion::finish(std::exception_ptr error, int source) {
  std::vector<Callback> callbacks;
  {
    const std::lock_guard lock(mutex_);
    error_ = std::move(error);
    source_ = source;
    callbacks.swap(callbacks_);
    done_.store(true, std::memory_order_release);
  }
  finished_.notify_all();
  for (const Callback& callback : callbacks) {
    callback(error_);
  }
}

void Completion::then(Callback callback) {
  std::unique_lock lock(mutex_);
  if (!done()) {
    callbacks_.push_back(std::move(callback));
    return;
  }
  lock.unlock();
  if (join) {
    join();
  }
  callback(error_);
}

bool Completion::wait(std::chrono::milliseconds limit) {
  const Meter::Hold hold(meter.get(), &call, !is_message && limit.count() == 0);
  if (make_way && !done()) {
    make_way();
  }
  // Most calls end sooner than a sleeping thread would wake.
  constexpr std::chrono::microseconds kBrief{100};
  for (Deadline deadline(limit, interrupt_); !done();) {
    if (deadline.expired()) {
      return false;
    }
    if (help) {
      help(*this);
    } else if (deadline.elapsed() < kBrief) {
      std::this_thread::yield();
    } else {
      std::unique_lock lock(mutex_);
      finished_.wait_for(lock, Deadline::kSlice, [&] { return done(); });
    }
  }
  if (error_) {
    std::rethrow_exception(error_);
  }
  if (join) {
    join();
  }
  return true;
}

}  // namespace detail
}  // namespace costep
