#pragma once

#include "costep/optim/applied.h"
#include "costep/optim/core.h"

namespace costep::detail {

class Reducer;
struct Division;
struct Trainable;

/// When a fused update runs.
enum class Timing : std::uint8_t {
  kInStep,
  kInBackward,  ///< and step() follows, which lets misuse be seen
  kUnattended,  ///< in backward, as after apply_optimizer_in_backward
};

/// An optimizer that is to be fused.
struct Fusion {
  std::shared_ptr<OptimizerCore> core;
  Timing timing = Timing::kInStep;
  std::int64_t period = 1;  ///< the passes that make an unattended update

  /// Called around an update that no call of step() has asked for.
  PassCallbacks callbacks;
};

/// Finds the optimizer's parameters among `trainables`, or refuses.
Division divide(const Fusion& fusion, std::span<const Trainable> trainables);

/// Makes the optimizer update in the reduction: each rank averages, updates and
/// publishes its own shard of each parameter, and keeps that shard's state.
void fuse(const std::shared_ptr<Reducer>& reducer, const Fusion& fusion);

/// Makes a fused optimizer an ordinary one, with the whole state.
void unfuse(const Reducer& reducer, OptimizerCore& core);

}  // namespace costep::detail
