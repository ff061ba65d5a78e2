#include "costep/comm/watch/meter.h"

#include <utility>

namespace costep::detail {
namespace {

constexpr std::size_t kMostLines = 256;

thread_local int open_holds = 0;

}  // namespace

void Ledger::add(std::int64_t call, std::int64_t nanoseconds) {
  while (lines.size() >= kMostLines) {
    std::map<std::int64_t, std::int64_t> coarser;
    for (const Line& line : std::exchange(lines, {})) {
      coarser[line.calls >> 1] += line.nanoseconds;
    }
    for (const auto& [calls, sum] : coarser) {
      lines.push_back({calls, sum});
    }
    ++shift;
  }
  if (lines.empty() || lines.back().calls != call >> shift) {
    lines.push_back({call >> shift, 0});
  }
  lines.back().nanoseconds += nanoseconds;
}

Meter::~Meter() {
  for (Meter* above = parent_.get(); above; above = above->parent_.get()) {
    const std::scoped_lock lock(above->mutex_);
    above->period_.ledgers.erase(id_);
  }
}

void Meter::count(std::int64_t call_bytes, Clock::duration call_waited,
                  bool on_gpu) {
  for (Meter* each = this; each; each = each->parent_.get()) {
    each->calls.fetch_add(1, std::memory_order_relaxed);
    if (on_gpu) {
      ++each->launches;
    }
    each->bytes.fetch_add(call_bytes, std::memory_order_relaxed);
    each->waited.fetch_add(call_waited.count(), std::memory_order_relaxed);
  }
}

void Meter::count_failure() {
  for (Meter* each = this; each; each = each->parent_.get()) {
    each->has_failure = true;
  }
}

Meter::Hold::Hold(Meter* meter, const std::atomic<std::int64_t>* call,
                  bool binds)
    : meter_(open_holds++ == 0 ? meter : nullptr),
      call_(call),
      start_(meter_ != nullptr ? Clock::now() : Clock::time_point()) {
  if (meter_ != nullptr && binds) {
    meter_->held.store(std::this_thread::get_id(), std::memory_order_relaxed);
  }
}

Meter::Hold::~Hold() {
  --open_holds;
  if (meter_ == nullptr) {
    return;
  }
  meter_->held.store({}, std::memory_order_relaxed);
  const std::chrono::nanoseconds length = Clock::now() - start_;
  const std::int64_t call = *call_;
  for (Meter* each = meter_; each; each = each->parent_.get()) {
    const std::scoped_lock lock(each->mutex_);
    each->period_.held += length;
    if (call != 0) {
      each->period_.ledgers[meter_->id_].add(call, length.count());
    }
  }
}

Meter::Period Meter::take() {
  const std::scoped_lock lock(mutex_);
  const Clock::time_point now = Clock::now();
  const std::int64_t total = bytes;
  period_.length = now - std::exchange(start_, now);
  period_.bytes = total - std::exchange(bytes_at_start_, total);
  return std::exchange(period_, {});
}

}  // namespace costep::detail
