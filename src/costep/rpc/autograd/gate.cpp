#include "costep/rpc/autograd/gate.h"

#include "costep/rpc/error.h"

namespace costep::rpc::detail {
namespace {

constexpr auto kReadersPatience = std::chrono::milliseconds(250);

}  // namespace

thread_local Gate::Reading* Gate::readings_of_thread_ = nullptr;

void Gate::enter(uint64_t context) {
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

void Gate::leave(uint64_t context) {
  const std::lock_guard lock(mutex_);
  if (--readers_[context] == 0) {
    readers_.erase(context);
  }
  if (readers_.empty()) {
    changed_.notify_all();
  }
}

Gate::Reading::Reading(Gate& gate, uint64_t context)
    : gate_(gate), context_(context), outer_(readings_of_thread_) {
  gate.enter(context);
  readings_of_thread_ = this;
}

Gate::Reading::~Reading() {
  readings_of_thread_ = outer_;
  gate_.leave(context_);
}

Gate::Writing::Writing(Gate& gate, Seconds limit) : gate_(gate) {
  std::unique_lock lock(gate.mutex_);
  if (gate.waiting_writers_++ == 0) {
    gate.waiting_since_ = Clock::now();
  }
  const bool is_clear = wait_until(gate.changed_, lock, after(limit), nullptr,
                                   [&] { return gate.readers_.empty(); });
  --gate.waiting_writers_;
  if (!is_clear) {
    gate.changed_.notify_all();
    throw TimeoutError(c10::str(
        "the step timed out after ", limit.count(), " s, and changed nothing ",
        "here: a function is still running in an autograd context, and may be ",
        "reading the weights. Let it return first, or use hogwild"));
  }
  ++gate.writers_;
}

Gate::Writing::~Writing() {
  const std::lock_guard lock(gate_.mutex_);
  if (--gate_.writers_ == 0) {
    gate_.changed_.notify_all();
  }
}

Gate::Pause::Pause() : innermost_(std::exchange(readings_of_thread_, nullptr)) {
  for (Reading* it = innermost_; it != nullptr; it = it->outer_) {
    it->gate_.leave(it->context_);
  }
}

Gate::Pause::~Pause() {
  for (Reading* it = innermost_; it != nullptr; it = it->outer_) {
    it->gate_.enter(it->context_);
  }
  readings_of_thread_ = innermost_;
}

}  // namespace costep::rpc::detail
