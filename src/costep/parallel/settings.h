#pragma once

#include "costep/comm/group.h"
#include "costep/optim/core.h"

namespace costep::detail {

/// A hash of all the options that decide an update.
std::uint64_t fingerprint(const OptimizerCore& core,
                          const StepOptions& options);

/// A barrier that refuses, on every rank, if they would update differently.
/// `history` is a number that ranks with the same state have in common.
void meet(const Group& channel, const OptimizerCore& core,
          const StepOptions& options, double history);

}  // namespace costep::detail
