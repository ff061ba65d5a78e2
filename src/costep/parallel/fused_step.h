#pragma once

#include "costep/optim/core.h"
#include "costep/parallel/reducer.h"

namespace costep::detail {

/// Makes `core` update in the reduction: each rank averages, updates and
/// publishes its own shard of each parameter, and keeps that shard's state.
void fuse(const std::shared_ptr<Reducer>& reducer,
          const std::shared_ptr<OptimizerCore>& core, bool in_backward);

}  // namespace costep::detail
