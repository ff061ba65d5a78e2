#pragma once

// Finds two ranks that wait for each other in different groups, as when one has
// run out of batches and calls a barrier while the other averages gradients.
// The comparison of calls cannot see that, since each group has its own.
//
// A thread *drives* a group if no other thread has ever called it. If that
// thread stands still in call n of group X, the idle groups that it drives will
// not move before that call ends. So it leaves a note in the job's store for
// each of them: "Y stays at call k until call n of X ends". A rank that stands
// still in a later call of Y reads the note. If it has not begun call n of X,
// and drives X with the very thread that stands still, neither can ever go on.
//
// One of the two groups must carry a wrapper's gradients. A user may hand any
// two of their own groups to two threads at any time.

#include <mutex>
#include <optional>
#include <set>
#include <string>

#include "costep/comm/bootstrap/store.h"

namespace costep::detail {

class GroupState;

/// The groups that one rank has in a job.
struct Family {
  std::mutex mutex;
  std::set<const GroupState*> groups;
};

/// Looks for a deadlock on behalf of one call, which is slow.
class DeadlockSearch {
 public:
  /// The rank is `doing` the present call of `group`. Returns why that can
  /// never end, once that is known.
  std::optional<std::string> look(const GroupState& group,
                                  const std::string& doing, const Store& store,
                                  Deadline& deadline);

 private:
  std::set<std::uint64_t> noted_;  // the groups' ids
};

}  // namespace costep::detail
