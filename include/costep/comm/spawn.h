#pragma once

#include <ATen/core/Generator.h>

#include <functional>

#include "costep/comm/group.h"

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

/// What random CPU operations draw from: the calling thread rank's own
/// generator or, on any other thread, PyTorch's default.
at::Generator default_generator();

/// Seeds that generator. torch::manual_seed does not reach thread ranks.
void manual_seed(std::uint64_t seed);

}  // namespace costep
