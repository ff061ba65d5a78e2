// One rank's life: it enters an epoch, trains in it, ends it, and decides from
// the ending whether to go on.

#include "costep/elastic/run.h"

#include <fstream>

#include "costep/base/environment.h"
#include "costep/comm/group_state.h"
#include "costep/elastic/training.h"

namespace costep::elastic::detail {
namespace {

using costep::detail::GroupState;
using costep::detail::is_comm_error;
using costep::detail::message_of;
using costep::detail::refuse;

/// How often the same ranks may fail before the same step.
constexpr int kMostAttempts = 3;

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

/// Tells costep-run how the job has ended, or with nothing that one runs.
void tell_launcher(const std::string& verdict) {
  if (const std::string path = costep::detail::variable("COSTEP_VERDICT");
      !path.empty()) {
    std::ofstream(path, std::ios::app) << verdict + '\n';
  }
}

class Rank {
 public:
  Rank(const Program& program, std::int64_t steps, const Options& options)
      : program_(program),
        options_(options),
        roster_(options),
        training_(program, steps, options, roster_) {
    share_terms(roster_.board(), steps, options);
  }

  /// Returns whether the job is done.
  bool serve_epoch() {
    const Epoch& epoch = roster_.enter();
    tell_launcher("");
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
      if (*is_interrupted_ || (program_.leaves && program_.leaves(error))) {
        watch.end(roster_.board(), {}, /*stays=*/false);
        throw;
      }
      ending = judge(error, epoch, group, watch);
    }
    ending = watch.end(roster_.board(), ending, /*stays=*/true);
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

 private:
  static std::int64_t newcomers_of(const Epoch& epoch) {
    return std::ranges::count(epoch.members, true, &Member::is_new);
  }

  bool is_short(const Epoch& epoch) const {
    return std::ssize(epoch.members) < options_.min_ranks;
  }

  Group connect(const Epoch& epoch, const Watch& watch) const {
    GroupOptions options = options_.group;
    options.interrupt = [alarm = watch.alarm(), own = options.interrupt,
                         is_interrupted = is_interrupted_] {
      alarm();
      try {
        if (own) {
          own();
        }
      } catch (...) {
        *is_interrupted = true;
        throw;
      }
    };
    return Group(GroupState::connect(
        roster_.board().store().under(c10::str("group/", epoch.number)),
        epoch.rank_of(roster_.self), static_cast<int>(epoch.members.size()),
        options, options.interrupt));
  }

  Ending train(const Epoch& epoch, const Group& group, Watch& watch) {
    if (is_short(epoch)) {
      give_up(epoch, group);
    }
    training_.resume(epoch, group);
    has_resumed_ = true;
    roster_.self.is_new = false;
    watch.note_state();
    return training_.train(group, watch);
  }

  [[noreturn]] void give_up(const Epoch& epoch, const Group& group) {
    std::string outcome;
    if (options_.directory && newcomers_of(epoch) < group.size()) {
      try {
        training_.resume(epoch, group);
        training_.save(group);
        outcome = c10::str("; the state is saved in ", *options_.directory);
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
        is_comm_error(error) || watch.has_sounded() ||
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

  const Program& program_;
  const Options& options_;
  Roster roster_;
  Training training_;
  const std::shared_ptr<std::atomic<bool>> is_interrupted_ =
      std::make_shared<std::atomic<bool>>();
  bool has_resumed_ = false;  // in this epoch
  int attempts_ = 0;
  std::int64_t failed_at_ = 0;
};

}  // namespace

void run(const Program& program, std::int64_t steps, const Options& options) {
  check(steps, options);
  for (Rank rank(program, steps, options); !rank.serve_epoch();) {
  }
}

}  // namespace costep::elastic::detail
