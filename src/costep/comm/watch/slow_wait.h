#pragma once

// Says why a wait takes long: once it has lasted for the *limit*, which is
// slow_wait_limit(). It asks the job's store and not the back end, so it works
// alike on one host and between hosts.
//
// After a sixth of the limit, a waiting rank posts two notes: the number of its
// call under its group, and a description under its rank in the job. At the
// limit it reads the others' notes. A rank that has not posted the same number
// is *missing*. The first of the ranks that wait together prints the line.
//
// From its first note on, a collective also looks for a deadlock (deadlock.h),
// every thirtieth of the limit.

#include <functional>
#include <mutex>
#include <optional>

#include "costep/comm/watch/deadlock.h"

namespace costep::detail {

/// COSTEP_SLOW_WAIT, or 30 s. With 0 nothing is printed or looked for.
std::chrono::seconds slow_wait_limit();

class SlowWait {
 public:
  /// For the collective with the number `call`, or if that is 0, for a message
  /// to or from `peer`, which is negative for any.
  SlowWait(const GroupState& group, std::function<std::string()> describe,
           std::int64_t call, int peer = -1)
      : group_(group),
        describe_(std::move(describe)),
        call_(call),
        peer_(peer) {}
  SlowWait(const SlowWait&) = delete;
  SlowWait& operator=(const SlowWait&) = delete;
  ~SlowWait() { end(); }

  /// Call this about once a slice while waiting. Throws in a deadlock.
  void tick();

  /// The time so far has been this rank's own work.
  void restart();

  /// After this it no longer uses the group.
  void end();

 private:
  enum class Stage : std::uint8_t { kQuiet, kPosted, kReported, kEnded };

  void post(const std::string& doing) const;
  void report() const;
  void refuse_deadlock();

  const GroupState& group_;
  std::function<std::string()> describe_;
  std::int64_t call_;
  int peer_;
  std::mutex mutex_;
  std::optional<Clock::time_point> start_;
  Stage stage_ = Stage::kQuiet;
  DeadlockSearch search_;
  Clock::time_point searched_;
  bool store_answers_ = true;  // c10d logs a trace for each call that fails
};

}  // namespace costep::detail
