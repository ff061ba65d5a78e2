#pragma once

// What a rank counts for Group::counters() and Group::timings().
//
// A *hold* is a stretch in which one of the user's threads stands still in a
// collective, or waits for one. Each group has a *ledger* of its holds by the
// number of the call, which ranks can compare because they make the same calls.
// A subgroup reports to its own meter and to those of all groups above it.

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "costep/base/deadline.h"

namespace costep::detail {

/// The holds of one group, in a bounded number of lines. When they run out,
/// each line comes to cover twice as many calls.
struct Ledger {
  struct Line {
    std::int64_t calls;  ///< their numbers, shifted right by `shift`
    std::int64_t nanoseconds;
  };

  void add(std::int64_t call, std::int64_t nanoseconds);

  int shift = 0;
  std::vector<Line> lines;
};

class Meter {
 public:
  /// `id` is alike on the group's ranks, and differs between groups.
  Meter(std::shared_ptr<Meter> parent, std::uint64_t id)
      : parent_(std::move(parent)), id_(id) {}
  Meter(const Meter&) = delete;
  Meter& operator=(const Meter&) = delete;
  ~Meter();

  const Meter& root() const { return parent_ ? parent_->root() : *this; }

  void count(std::int64_t call_bytes, Clock::duration call_waited,
             bool on_gpu = false);
  void count_failure();

  /// Times a hold, unless this thread is in one already. `call` is read at its
  /// end, and is 0 for a hold that the other ranks do not share. Without a
  /// meter it times nothing, which suits a thread that works in the background.
  /// A hold `binds` if it cannot end before the group's present call does, so
  /// that the search for deadlocks may count its thread as stuck in that call.
  class Hold {
   public:
    Hold() : Hold(nullptr, nullptr, false) {}
    Hold(Meter* meter, const std::atomic<std::int64_t>* call, bool binds);
    Hold(const Hold&) = delete;
    Hold& operator=(const Hold&) = delete;
    ~Hold();

   private:
    Meter* meter_;
    const std::atomic<std::int64_t>* call_;
    Clock::time_point start_;
  };

  /// What has happened between two calls of take().
  struct Period {
    Clock::duration length{};
    Clock::duration held{};
    std::int64_t bytes = 0;
    std::map<std::uint64_t, Ledger> ledgers;  ///< by the groups' ids
  };

  Period take();

  std::atomic<std::int64_t> calls = 0;
  std::atomic<std::int64_t> launches = 0;  ///< the calls that went to NCCL
  std::atomic<std::int64_t> bytes = 0;
  std::atomic<Clock::rep> waited = 0;
  std::atomic<bool> has_failure = false;
  std::atomic<std::thread::id> held;  ///< a thread whose hold binds, if any

 private:
  const std::shared_ptr<Meter> parent_;
  const std::uint64_t id_;
  std::mutex mutex_;
  Period period_;
  Clock::time_point start_ = Clock::now();
  std::int64_t bytes_at_start_ = 0;
};

}  // namespace costep::detail
