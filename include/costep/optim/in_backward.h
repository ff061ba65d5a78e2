#pragma once

#include <cstdint>

#include "costep/optim/optimizer.h"

namespace costep {

/// The options of apply_optimizer_in_backward().
struct InBackwardOptions {
  /// The number of backward passes whose gradients make one update.
  std::int64_t accumulation_steps = 1;

  /// If false, backward() updates nothing until a DistributedDataParallel has
  /// wrapped the parameters.
  bool register_hook = true;
};

/// Makes backward() update each of the optimizer's parameters as its gradient
/// arrives, and free that gradient. This lasts until the optimizer is destroyed
/// or given to remove_optimizer_from_backward().
///
/// step() applies what has accumulated so far and zero_grad() discards it; both
/// restart the count. Clipping by norm needs all gradients at once, and is
/// refused. Frozen parameters must stay frozen.
///
/// A DistributedDataParallel that wraps the parameters afterwards fuses the
/// optimizer: it then updates from the average, and its state is sharded.
void apply_optimizer_in_backward(Optimizer& optimizer,
                                 const InBackwardOptions& options = {});

/// Returns the updates to step(). Does nothing if they run there already. Every
/// rank calls this if the parameters have been wrapped.
void remove_optimizer_from_backward(Optimizer& optimizer);

}  // namespace costep
