#pragma once

#include "costep/comm/group.h"
#include "costep/optim/param_state.h"

namespace costep::detail {

/// Drops the tensors that all ranks hold bit for bit alike: to average them
/// would only round them, or overflow. All ranks must pass the same names.
void drop_constants(const Group& group, NamedTensors& tensors);

}  // namespace costep::detail
