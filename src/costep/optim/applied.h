#pragma once

// What data parallelism needs to know of an optimizer in backward.

#include <functional>

#include "costep/optim/in_backward.h"

namespace costep::detail {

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

}  // namespace costep::detail
