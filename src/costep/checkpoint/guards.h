#pragma once

// What a save refuses, because training would not resume as it would have gone
// on.

#include "costep/checkpoint/communicator.h"
#include "costep/checkpoint/parts/part.h"

namespace costep::checkpoint::detail {

/// Refuses, on every rank, a weight that differs between the ranks of a wrapper
/// and has no policy for that.
void require_alike_replicas(const Survey& survey, const Communicator& comm);

/// Refuses gradients on an optimizer's `params` that are waiting for its step.
/// `are_new` says that the optimizer knows that it has not used them.
void refuse_waiting_gradients(const std::vector<at::Tensor>& params,
                              bool are_new);

}  // namespace costep::checkpoint::detail
