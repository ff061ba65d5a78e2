#include "costep/comm/watch/deadlock.h"

#include <map>
#include <sstream>

#include "costep/comm/group_state.h"

namespace costep::detail {
namespace {

/// The calls that have begun in each idle group that `driver` drives, by id.
/// That thread stands still in `busy`.
std::map<std::uint64_t, std::int64_t> groups_driven_by(std::thread::id driver,
                                                       const GroupState& busy) {
  Family& family = *busy.lineage.family;
  std::map<std::uint64_t, std::int64_t> calls;
  const std::scoped_lock lock(family.mutex);
  for (const GroupState* each : family.groups) {
    if ((busy.carries_gradients || each->carries_gradients) &&
        each->sequencer->waits_for(driver)) {
      calls[each->lineage.id] = each->collectives;
    }
  }
  return calls;
}

}  // namespace

std::optional<std::string> DeadlockSearch::look(const GroupState& group,
                                                const std::string& doing,
                                                const Store& store,
                                                Deadline& deadline) {
  const std::thread::id driver = group.meter->held;
  if (driver == std::thread::id()) {
    return std::nullopt;
  }
  const std::uint64_t own = group.lineage.id;
  const std::string waits =
      c10::str("rank ", group.lineage.ranks[group.rank], " waits in ", doing);
  const auto driven = groups_driven_by(driver, group);
  for (const auto& [id, calls] : driven) {
    if (noted_.insert(id).second) {
      store.set(
          c10::str("stays/", id),
          c10::str(calls, " ", own, " ", group.collectives.load(), " ", waits),
          deadline);
    }
  }

  std::istringstream note(
      store.peek(c10::str("stays/", own), deadline).value_or(""));
  std::int64_t stays_at = 0;
  std::int64_t until = 0;
  std::uint64_t other = 0;
  std::string peer_waits;
  if (std::getline(note >> stays_at >> other >> until >> std::ws, peer_waits) &&
      stays_at < group.collectives && driven.contains(other) &&
      driven.at(other) < until) {
    return c10::str("the ranks wait for each other: ", waits, ", while ",
                    peer_waits,
                    ". They have not made the same calls, as when one has run "
                    "out of batches");
  }
  return std::nullopt;
}

}  // namespace costep::detail
