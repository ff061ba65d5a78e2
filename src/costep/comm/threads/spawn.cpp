#include "costep/comm/spawn.h"

#include <iostream>
#include <numeric>

#include "costep/comm/group_state.h"
#include "costep/comm/threads/alarm.h"
#include "costep/comm/threads/thread_rank.h"

namespace costep {
namespace {

/// How long ranks may run on after a failure before they are reported.
constexpr std::chrono::seconds kGrace{5};

/// Who still runs, and what went wrong first.
class Outcome {
 public:
  explicit Outcome(int size) : running_(size) {
    std::iota(running_.begin(), running_.end(), 0);
  }

  /// Records an error. A rank that throws drops its subgroups first, so a
  /// peer's CommError can come in before its cause, which then replaces it.
  void fail(int rank, const std::exception_ptr& error) {
    const std::lock_guard lock(mutex_);
    if (!error_ ||
        (detail::is_comm_error(error_) && !detail::is_comm_error(error))) {
      error_ = error;
      reason_ =
          c10::str("rank ", rank, " threw: ", detail::first_line_of(error));
      alarm->sound(reason_);
    }
    changed_.notify_all();
  }

  void finish(int rank) {
    const std::lock_guard lock(mutex_);
    std::erase(running_, rank);
    changed_.notify_all();
  }

  void report_stuck_ranks() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return error_ || running_.empty(); });
    if (!changed_.wait_for(lock, kGrace, [&] { return running_.empty(); })) {
      std::cerr << "costep::spawn: " << reason_
                << "\ncostep::spawn: still waiting for "
                << detail::name_ranks(running_) << ", busy outside costep\n";
    }
  }

  void rethrow() {
    const std::lock_guard lock(mutex_);
    if (error_) {
      std::rethrow_exception(std::exchange(error_, nullptr));
    }
  }

  const std::shared_ptr<detail::Alarm> alarm =
      std::make_shared<detail::Alarm>();

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<int> running_;
  std::exception_ptr error_;
  std::string reason_;
};

}  // namespace

void spawn(int size, const std::function<void(Group)>& rank_main,
           const GroupOptions& options) {
  if (size < 1) {
    detail::refuse("spawn: the number of ranks must be positive, but is ",
                   size);
  }
  Outcome outcome(size);
  GroupOptions watched = options;
  watched.interrupt = detail::Alarm::watch(outcome.alarm, options.interrupt);
  const detail::Store store = detail::Store::in_memory();
  const int threads = detail::ThreadRank::share_of_threads(size);

  const auto run_rank = [&](int rank) {
    std::shared_ptr<detail::GroupState> world;
    try {
      const detail::ThreadRank own_globals(threads);
      world = detail::GroupState::connect(store, rank, size, watched,
                                          watched.interrupt);
      rank_main(Group(world));
    } catch (...) {
      outcome.fail(rank, std::current_exception());
      if (world) {
        world->fail("its work", std::current_exception());
      }
    }
    world = nullptr;
    outcome.finish(rank);
  };

  {
    std::vector<std::jthread> ranks;
    for (int rank = 0; rank < size; ++rank) {
      try {
        ranks.emplace_back(run_rank, rank);
      } catch (const std::system_error&) {
        outcome.fail(rank, std::current_exception());
        outcome.finish(rank);
      }
    }
    outcome.report_stuck_ranks();
  }
  outcome.rethrow();
}

}  // namespace costep
