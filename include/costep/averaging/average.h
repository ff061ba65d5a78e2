#pragma once

#include <optional>
#include <string>
#include <vector>

#include "costep/comm/group.h"
#include "costep/optim/param_group.h"

namespace costep {

/// Tensors that are averaged along with the parameters, such as buffers and
/// optimizer state. Either all ranks pass some list or none does. A tensor that
/// is not floating-point, that is equal on all ranks, or whose name some rank
/// lacks, is left alone.
using ExtraTensors = std::optional<NamedTensors>;

/// Replaces each parameter that requires a gradient by its mean over `group`,
/// in place. If the ranks pass different sets, all are told and none changes.
void average_parameters(at::TensorList params, const Group& group,
                        const ExtraTensors& extras = {});

}  // namespace costep
