#pragma once

#include "costep/comm/group.h"

namespace costep::detail {

/// Replaces `tensors`, of one dtype and device, by their means over the ranks.
/// An element that is equal on all ranks keeps its value, on any back end.
void average_in_place(const Group& group, at::TensorList tensors);

}  // namespace costep::detail
