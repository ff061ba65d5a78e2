#pragma once

#include <ATen/core/Tensor.h>

#include "costep/comm/group_state.h"

namespace costep::detail {

/// All-reduces a sparse COO tensor in place, by gathering every rank's entries.
/// The result is coalesced.
void all_reduce_sparse(GroupState& group, const at::Tensor& tensor,
                       ReduceOp op);

}  // namespace costep::detail
