#pragma once

#include "costep/comm/completion.h"
#include "costep/comm/network/c10d_versions.h"

namespace costep::detail {

/// Sends inputs[r] to each other rank r of a Gloo group, and receives
/// outputs[r] from it. Empty tensors are skipped.
///
/// A Gloo rank may send only once it has heard that its peer is receiving.
/// Gloo's own all-to-all and all-gather send first, so that word queues behind
/// the later rank's data, and the two directions of a link take turns. Posting
/// the receives first halves the time on a slow link.
std::shared_ptr<Completion> swap_with_all(c10d::ProcessGroup& group,
                                          at::TensorList outputs,
                                          at::TensorList inputs, int tag,
                                          std::chrono::milliseconds timeout);

}  // namespace costep::detail
