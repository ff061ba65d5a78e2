#include "costep/rpc/autograd/weights_lock.h"

#include "costep/rpc/error.h"

namespace costep::rpc::detail {
namespace {

constexpr auto kReadersPatience = std::chrono::milliseconds(250);

}  // namespace

thread_local WeightsLock::Reading* WeightsLock::readings_of_thread_ = nullptr;

void WeightsLock::enter(uint64_t context) {
  std::unique_lock lock(mutex_);
  const auto patience = std::max<Clock::duration>(
      kReadersPatience,
      waiting_writers_ > 0 ? Clock::now() - waiting_since_ : Clock::duration());
  changed_.wait_for(lock, patience, [&] {
    return writers_ + waiting_writers_ == 0 ||
           (context != 0 && readers_.contains(context));
  });
  changed_.wait(lock, [&] { return writers_ == 0; });
  ++readers_[context];
}

void WeightsLock::leave(uint64_t context) {
  const std::lock_guard lock(mutex_);
  if (--readers_[context] == 0) {
    readers_.erase(context);
  }
  if (readers_.empty()) {
    changed_.notify_all();
  }
}

WeightsLock::Reading::Reading(WeightsLock& weights_lock, uint64_t context)
    : weights_lock_(weights_lock),
      context_(context),
      outer_(readings_of_thread_) {
  weights_lock.enter(context);
  readings_of_thread_ = this;
}

WeightsLock::Reading::~Reading() {
  readings_of_thread_ = outer_;
  weights_lock_.leave(context_);
}

WeightsLock::Writing::Writing(WeightsLock& weights_lock, Seconds limit)
    : weights_lock_(weights_lock) {
  std::unique_lock lock(weights_lock.mutex_);
  if (weights_lock.waiting_writers_++ == 0) {
    weights_lock.waiting_since_ = Clock::now();
  }
  const bool is_clear =
      wait_until(weights_lock.changed_, lock, after(limit), nullptr,
                 [&] { return weights_lock.readers_.empty(); });
  --weights_lock.waiting_writers_;
  if (!is_clear) {
    weights_lock.changed_.notify_all();
    throw TimeoutError(c10::str(
        "the step timed out after ", limit.count(), " s, and changed nothing ",
        "here: a function is still running in an autograd context, and may be ",
        "reading the weights. Let it return first, or use hogwild"));
  }
  ++weights_lock.writers_;
}

WeightsLock::Writing::~Writing() {
  const std::lock_guard lock(weights_lock_.mutex_);
  if (--weights_lock_.writers_ == 0) {
    weights_lock_.changed_.notify_all();
  }
}

WeightsLock::Pause::Pause()
    : innermost_(std::exchange(readings_of_thread_, nullptr)) {
  for (Reading* it = innermost_; it != nullptr; it = it->outer_) {
    it->weights_lock_.leave(it->context_);
  }
}

WeightsLock::Pause::~Pause() {
  for (Reading* it = innermost_; it != nullptr; it = it->outer_) {
    it->weights_lock_.enter(it->context_);
  }
  readings_of_thread_ = innermost_;
}

}  // namespace costep::rpc::detail
