#include "costep/comm/watch/slow_wait.h"

#include <climits>

#include "costep/base/environment.h"
#include "costep/base/log.h"
#include "costep/comm/group_state.h"

namespace costep::detail {
namespace {

constexpr std::size_t kMostNamed = 8;

/// Runs `use` on the job's store. That may have failed along with the job.
bool with_store(const GroupState& group, const auto& use) {
  const Interrupt none;
  Deadline deadline(std::chrono::seconds(2), none);
  try {
    if (group.lineage.store) {
      use(*group.lineage.store, deadline);
    }
    return group.lineage.store.has_value();
  } catch (const CommError&) {
    return false;
  }
}

std::string call_key(const GroupState& group, int rank) {
  return c10::str("waits/", group.lineage.id, "/", rank);
}

std::string doing_key(const GroupState& group, int rank) {
  return c10::str("does/", group.lineage.ranks[rank]);
}

}  // namespace

std::chrono::seconds slow_wait_limit() {
  constexpr const char* kName = "COSTEP_SLOW_WAIT";
  return std::chrono::seconds(is_set(kName) ? whole_number(kName, 0, INT_MAX)
                                            : 30);
}

void SlowWait::tick() {
  const std::scoped_lock lock(mutex_);
  if (stage_ == Stage::kEnded || group_.slow_wait.count() == 0) {
    return;
  }
  start_ = start_.value_or(Clock::now());
  const Clock::duration elapsed = Clock::now() - *start_;
  if (stage_ == Stage::kQuiet && 6 * elapsed >= group_.slow_wait) {
    stage_ = Stage::kPosted;
    post(describe_());
  } else if (stage_ == Stage::kPosted && elapsed >= group_.slow_wait) {
    stage_ = Stage::kReported;
    report();
  }
  if (stage_ != Stage::kQuiet && call_ != 0 && store_answers_ &&
      30 * (Clock::now() - searched_) >= group_.slow_wait) {
    refuse_deadlock();
    searched_ = Clock::now();
  }
}

void SlowWait::refuse_deadlock() {
  std::optional<std::string> cause;
  store_answers_ =
      with_store(group_, [&](const Store& store, Deadline& deadline) {
        cause = search_.look(group_, describe_(), store, deadline);
      });
  if (cause) {
    throw CommError(*cause);
  }
}

void SlowWait::restart() {
  const std::scoped_lock lock(mutex_);
  start_.reset();
}

void SlowWait::end() {
  const std::scoped_lock lock(mutex_);
  const Stage reached = std::exchange(stage_, Stage::kEnded);
  if (reached == Stage::kPosted || reached == Stage::kReported) {
    post("");
  }
}

void SlowWait::post(const std::string& doing) const {
  with_store(group_, [&](const Store& store, Deadline& deadline) {
    store.set(doing_key(group_, group_.rank), doing, deadline);
    if (call_ != 0 && !doing.empty()) {
      store.set(call_key(group_, group_.rank), std::to_string(call_), deadline);
    }
  });
}

void SlowWait::report() const {
  const std::vector<int>& names = group_.lineage.ranks;
  std::vector<std::string> missing;
  bool is_first = true;
  const auto ask = [&](const Store& store, Deadline& deadline) {
    for (int rank = 0; rank < group_.size && is_first; ++rank) {
      if (rank == group_.rank || (peer_ >= 0 && rank != peer_)) {
        continue;
      }
      if (call_ != 0 && store.peek(call_key(group_, rank), deadline) ==
                            std::to_string(call_)) {
        is_first = rank > group_.rank;
      } else if (missing.size() == kMostNamed) {
        missing.emplace_back("others");
      } else if (missing.size() < kMostNamed) {
        const std::string doing =
            store.peek(doing_key(group_, rank), deadline).value_or("");
        missing.push_back(c10::str(
            "rank ", names[rank], ", which ",
            doing.empty() ? group_.describe_last_call() : "waits in " + doing));
      }
    }
  };
  const bool knows = with_store(group_, ask);
  if (is_first) {
    log_line(c10::str(
        "rank ", names[group_.rank], " has waited ", group_.slow_wait.count(),
        " s in ", describe_(),
        !knows ? ", and the job's store does not say for whom"
        : missing.empty()
            ? ", which all ranks have entered: the network is slow or cut, or "
              "a rank has frozen"
            : " for " + c10::Join("; and for ", missing)));
  }
}

}  // namespace costep::detail
