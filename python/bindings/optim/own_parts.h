#pragma once

// A parameter is a rank's *own part* if the other ranks hold different ones, as
// under FSDP or in a pipeline. The norm to clip by must then be added up over
// the ranks. Gradients are of one *kind* if the same ranks divide them. Each
// kind is measured here, and Python adds the ranks' results.

#include <span>

#include "bindings/optim/mirror.h"

namespace costep::python {

/// The squared norm of the clipped gradients of each kind. `kinds` has a number
/// for each parameter. Without `grads`, it measures each `.grad`.
std::vector<double> squared_norms_by_kind(const detail::OptimizerCore& core,
                                          const std::vector<std::size_t>& kinds,
                                          std::span<const at::Tensor> grads,
                                          const StepOptions& options);

/// Where the parameters that `max_grad_norm` covers are only this rank's part
/// of a model, puts the norm over all parts into `options`. The mirror must be
/// up to date with `source`. Without `grads`, it measures each `.grad`.
void clip_across_ranks(Mirror& mirror, py::handle source,
                       std::span<const at::Tensor> grads, StepOptions& options);

}  // namespace costep::python
