#pragma once

// What a PostLocalSGDOptimizer hands to its averager, in either language.

#include <c10/util/FunctionRef.h>

#include "costep/optim/core.h"

namespace costep::detail {

/// Makes each rank update its whole model, or refuses an optimizer that cannot.
void require_local_update(OptimizerCore& core);

using Average = c10::function_ref<void(const std::vector<at::Tensor>& weights,
                                       const NamedTensors& moments)>;

/// Lets `average` change the optimizer's weights, and its moments if asked for.
/// A rounded parameter lacks the progress of small steps, so where there are
/// master weights it gets those, and the parameters follow them.
void average_exactly(OptimizerCore& core, bool with_moments, Average average);

}  // namespace costep::detail
