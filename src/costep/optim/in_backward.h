#pragma once

#include <cstdint>
#include <functional>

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

namespace detail {

/// Called around each backward pass that updates, without the optimizer's lock.
struct PassCallbacks {
  std::function<void()> before = [] {};
  std::function<void()> after = [] {};
  std::function<void()> translate_error = [] {};  ///< see BackwardListener
};

/// An optimizer that is applied in backward.
struct Applied {
  std::shared_ptr<OptimizerCore> core;
  InBackwardOptions options;
  PassCallbacks callbacks;
};

void place_in_backward(const Applied& applied);

/// The optimizer that updates `param` in backward on this rank alone, if any.
std::optional<Applied> applied_to(const at::Tensor& param);

/// Refuses groups that clip, which an update in backward cannot.
void refuse_clipping(std::span<const ParamGroup> groups);

}  // namespace detail
}  // namespace costep
