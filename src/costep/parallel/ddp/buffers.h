#pragma once

#include <string>
#include <vector>

#include "costep/comm/group.h"

namespace costep::detail {

using TensorsByName = std::vector<std::pair<std::string, at::Tensor>>;

/// A digest of the buffers' names, dtypes and shapes.
std::uint32_t outline_of(const TensorsByName& buffers);

/// Copies the root's buffers into the other ranks'. Unless the ranks are known
/// to have the `same_outline`, it leaves out those that some rank lacks or has
/// in another shape, such as a cache. All ranks call this.
void broadcast_buffers(const Group& channel, TensorsByName buffers, int root,
                       bool same_outline);

}  // namespace costep::detail
