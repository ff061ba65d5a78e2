// One rank's life: it enters an epoch, trains in it, ends it, and decides from
// the ending whether to go on. board.h has the terms.
//
// A rank is *told to stop* by SIGTERM or SIGINT, by its interrupt hook, or by
// an exception such as Python's SystemExit. That may be in the middle of a
// step, when its state is of no use. So if the job has a directory:
//
//   1. The rank ends the epoch, but asks for a place in the next.
//   2. In that one nobody trains. All load the newest snapshot, and save it.
//   3. The rank leaves with its exception or signal, and the others go on.

#include "costep/elastic/run.h"

#include <fstream>

#include "costep/base/environment.h"
#include "costep/base/log.h"
#include "costep/comm/group_state.h"
#include "costep/elastic/deferred_stop.h"
#include "costep/elastic/training.h"

namespace costep::elastic::detail {
namespace {

using costep::detail::first_line_of;
using costep::detail::GroupState;
using costep::detail::is_comm_error;
using costep::detail::message_of;
using costep::detail::refuse;

/// How often the same ranks may fail before the same step.
constexpr int kMostAttempts = 3;

constexpr const char* kStopped = "a signal has told this rank to stop";

void check(std::int64_t steps, const Options& options) {
  const auto require = [](bool holds, const char* what) {
    if (!holds) {
      refuse("elastic::run: ", what);
    }
  };
  require(steps >= 0, "steps cannot be negative");
  require(options.min_ranks >= 1, "min_ranks must be 1 or more");
  require(options.copies >= 1, "copies must be 1 or more");
  require(options.snapshot_every.value_or(1) >= 1,
          "snapshot_every must be 1 or more");
  require(options.save_every.count() >= 0, "save_every cannot be negative");
  require(options.silence.count() >= 8, "silence must be 8 ms or more");
  require(options.patience.count() > 0, "patience must be positive");
  costep::detail::resolve(options.group);
}

/// Refuses a rank that would not end or save with the others.
void share_terms(const Board& board, std::int64_t steps,
                 const Options& options) {
  const std::string own =
      c10::str("steps=", steps, ", min_ranks=", options.min_ranks,
               ", copies=", options.copies,
               options.directory ? " and a" : " and no", " directory");
  if (const std::string first = board.claim("terms", own).text();
      first != own) {
    refuse("elastic::run: the job in this store has ", first,
           ", but this rank has ", own);
  }
}

/// tools/costep-run/job.cpp lists the verdicts.
void tell_launcher(const std::string& verdict) {
  if (const std::string path = costep::detail::variable("COSTEP_VERDICT");
      !path.empty()) {
    std::ofstream(path, std::ios::app) << verdict + '\n';
  }
}

/// The user's interrupt hook and the deferred signals, as one hook.
struct StopRequest {
  void poll() {
    try {
      if (own) {
        own();
      }
      if (DeferredStop::is_pending() && !is_heeded) {
        throw Error(kStopped);
      }
    } catch (...) {
      has_come = true;
      throw;
    }
  }

  Interrupt own;
  std::atomic<bool> has_come = false;   // poll() has thrown
  std::atomic<bool> is_heeded = false;  // so a pending signal throws no more
};

class Rank {
 public:
  Rank(const Program& program, std::int64_t steps, const Options& options)
      : stop_(std::make_shared<StopRequest>(options.group.interrupt)),
        program_(program),
        options_(with_interrupt(options)),
        roster_(options_),
        training_(program, steps, options_, roster_) {
    share_terms(roster_.board(), steps, options);
  }

  void serve() {
    std::exception_ptr cause;
    try {
      while (!serve_epoch()) {
      }
      return;
    } catch (...) {
      if (!is_told_to_stop(std::current_exception()) || !has_work_to_save()) {
        throw;
      }
      // A signal replaces the error that it has caused, whose Python traceback
      // would keep the old state alive during the save.
      cause = DeferredStop::is_pending()
                  ? std::make_exception_ptr(Error(kStopped))
                  : std::current_exception();
    }
    save_before_leaving();
    std::rethrow_exception(cause);
  }

 private:
  Options with_interrupt(Options options) const {
    options.group.interrupt = [stop = stop_] { stop->poll(); };
    return options;
  }

  bool is_told_to_stop(const std::exception_ptr& error) const {
    return (program_.leaves && program_.leaves(error)) || stop_->has_come ||
           (DeferredStop::is_pending() && !stop_->is_heeded);
  }

  bool has_work_to_save() const {
    return options_.directory && !roster_.self.is_new && !roster_.is_leaving;
  }

  /// A launcher's signal also ends a data loader's workers, and the error about
  /// that can come at any moment. So here any error gets another attempt.
  void save_before_leaving() {
    stop_->is_heeded = roster_.is_leaving = true;
    stop_->has_come = false;
    for (int attempt = 1; !has_saved_to_leave_; ++attempt) {
      try {
        program_.drop();
        while (!serve_epoch()) {
        }
        return;
      } catch (const std::exception&) {
        const std::exception_ptr error = std::current_exception();
        if (attempt == kMostAttempts || is_told_to_stop(error)) {
          costep::detail::log_line(
              "this rank stops before the job has saved: " +
              first_line_of(error));
          return;
        }
      }
    }
  }

  /// Returns whether this rank's part is done.
  bool serve_epoch() {
    const Epoch& epoch = roster_.enter();
    tell_launcher(options_.directory ? "saves" : "runs");
    if (epoch.has_lost || training_.furthest() > failed_at_) {
      attempts_ = 0;
    }
    Watch watch(roster_.board(), epoch, roster_.self, options_.silence);
    has_resumed_ = false;
    Group group;
    Ending ending;
    std::exception_ptr error;
    try {
      group = connect(epoch, watch);
      ending = train(epoch, group, watch);
    } catch (...) {
      error = std::current_exception();
      if (is_told_to_stop(error)) {
        stop_->has_come = stop_->is_heeded = true;
        watch.end(roster_.board(), {}, /*stays=*/has_work_to_save());
        if (group.is_member()) {
          group.abort(first_line_of(error));
        }
        throw;
      }
      ending = judge(error, epoch, group, watch);
    }
    if (has_saved_to_leave_) {
      tell_launcher("runs");
      watch.end(roster_.board(), {}, /*stays=*/false);
      return true;
    }
    ending = watch.end(roster_.board(), ending, /*stays=*/true);
    if (ending.reason.empty()) {  // a rank comes or stops, which is no failure
      attempts_ = 0;
    }
    if (ending.kind == Ending::kDone) {
      std::string verdict = "done";
      for (const Member& member : epoch.members) {
        verdict += c10::str(" ", member.process_group);
      }
      tell_launcher(verdict);
      return true;
    }
    if (group.is_member()) {
      group.abort(ending.reason);
    }
    if (ending.kind == Ending::kError) {
      tell_launcher("failed");
      if (error && (ending.culprit == roster_.self.token || is_short(epoch) ||
                    !is_comm_error(error))) {
        std::rethrow_exception(error);
      }
      throw Error("the job has ended: " + ending.reason);
    }
    if (ending.kind == Ending::kRefusal && roster_.self.is_new) {
      if (newcomers_of(epoch) == 1) {
        refuse("the job has refused this rank, and goes on without it: ",
               ending.reason);
      }
      roster_.self.comes_alone = true;
    }
    error = nullptr;  // whose traceback may hold the state
    program_.drop();
    return false;
  }

  static std::int64_t newcomers_of(const Epoch& epoch) {
    return std::ranges::count(epoch.members, true, &Member::is_new);
  }

  bool is_short(const Epoch& epoch) const {
    return std::ssize(epoch.members) < options_.min_ranks && !epoch.is_farewell;
  }

  Group connect(const Epoch& epoch, const Watch& watch) const {
    GroupOptions options = options_.group;
    options.interrupt = watch.alarm(options.interrupt);
    return Group(GroupState::connect(
        roster_.board().store().under(c10::str("group/", epoch.number)),
        epoch.rank_of(roster_.self), static_cast<int>(epoch.members.size()),
        options, options.interrupt));
  }

  Ending train(const Epoch& epoch, const Group& group, Watch& watch) {
    if (is_short(epoch)) {
      give_up(epoch, group);
    }
    const bool only_saves =
        Communicator(group).any(epoch.is_farewell || roster_.is_leaving);
    training_.resume(epoch, group, only_saves);
    has_resumed_ = true;
    roster_.self.is_new = false;
    watch.note_state();
    if (only_saves) {
      training_.save(group);
      has_saved_to_leave_ = roster_.is_leaving;
      group.barrier();
      return {Ending::kChange};
    }
    return training_.train(group, watch);
  }

  [[noreturn]] void give_up(const Epoch& epoch, const Group& group) {
    std::string outcome;
    if (options_.directory && newcomers_of(epoch) < group.size()) {
      try {
        training_.resume(epoch, group, /*only_saves=*/true);
        if (training_.save(group)) {
          outcome = c10::str("; the state is saved in ", *options_.directory);
        }
      } catch (const std::exception& error) {
        outcome = c10::str("; the state could not be saved: ", error.what());
      }
    }
    throw CommError(
        c10::str("min_ranks is ", options_.min_ranks, ", but after ",
                 std::chrono::duration<double>(options_.patience).count(),
                 " s the job has only ", group.size(), outcome));
  }

  /// What an exception means for the job.
  Ending judge(const std::exception_ptr& error, const Epoch& epoch,
               const Group& group, const Watch& watch) {
    const std::string what = message_of(error);
    const std::string& token = roster_.self.token;
    // Other libraries report a failed group in exceptions of their own.
    const bool is_failure =
        is_comm_error(error) || watch.has_sounded() || roster_.is_leaving ||
        (group.is_member() &&
         costep::detail::state_of(group).meter->has_failure);
    if (is_failure && !is_short(epoch)) {
      failed_at_ = training_.furthest();
      const bool has_death = std::ranges::any_of(
          epoch.members,
          [&](const Member& member) { return member.has_died(roster_.self); });
      if (has_death || ++attempts_ < kMostAttempts) {
        return {Ending::kChange, what};
      }
      return {Ending::kError,
              c10::str("the same ranks have failed ", kMostAttempts,
                       " times before step ", failed_at_ + 1, ": ", what),
              token};
    }
    const std::int64_t newcomers = newcomers_of(epoch);
    if (!has_resumed_ && !is_short(epoch) && newcomers > 0 &&
        newcomers < std::ssize(epoch.members)) {
      return {Ending::kRefusal, what};
    }
    return {Ending::kError,
            c10::str("on rank ", epoch.rank_of(roster_.self), ": ", what),
            token};
  }

  const std::shared_ptr<StopRequest> stop_;
  const Program& program_;
  const Options options_;
  Roster roster_;
  Training training_;
  bool has_saved_to_leave_ = false;
  bool has_resumed_ = false;  // in this epoch
  int attempts_ = 0;
  std::int64_t failed_at_ = 0;
};

}  // namespace

void run(const Program& program, std::int64_t steps, const Options& options) {
  check(steps, options);
  std::optional<DeferredStop> deferred;
  if (options.directory) {
    deferred.emplace();
  }
  Rank(program, steps, options).serve();
}

}  // namespace costep::elastic::detail
