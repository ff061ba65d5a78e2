#pragma once

// What a save refuses, because training would not resume as it would have gone
// on.

#include "costep/checkpoint/parts/part.h"

namespace costep::checkpoint::detail {

/// A weight of a wrapper that has no policy for differing between the ranks.
struct ReplicatedWeight {
  std::string path;
  std::int64_t replica_set;
  std::string key;  ///< in the Writer
};

std::vector<ReplicatedWeight> replicated_weights(const Survey& survey,
                                                 Writer& writer);

/// Each rank lists the checksums of those weights. Rank 0 compares the lists,
/// and refuses a weight that differs within its replica set.
Json describe_replicas(const std::vector<ReplicatedWeight>& weights,
                       Writer& writer);
void require_alike_replicas(const std::vector<Json>& by_rank);

/// Refuses gradients on an optimizer's `params` that are waiting for its step.
/// `are_new` says that the optimizer knows that it has not used them.
void refuse_waiting_gradients(const std::vector<at::Tensor>& params,
                              bool are_new);

}  // namespace costep::checkpoint::detail
