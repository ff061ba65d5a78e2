#pragma once

#include <functional>

#include "costep/comm/group.h"
#include "costep/comm/thread_rank.h"

namespace costep {

/// Runs `rank_main` on `size` new threads, the ranks of one group, and waits
/// for them. Each has its own generator (see manual_seed) and a share of the
/// calling thread's ATen threads.
///
/// When one throws, the others' waits end with a CommError, and the first error
/// is rethrown here. A rank that then stays in its own code cannot be stopped;
/// it is named on standard error.
void spawn(int size, const std::function<void(Group)>& rank_main,
           const GroupOptions& options = {});

}  // namespace costep
