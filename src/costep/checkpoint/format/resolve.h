#pragma once

// The inverse of merge(). Where the ranks saved different values, a job of the
// same size gives each rank its own. A job of another size follows the node's
// *policy*, an OnResize, which either the save or the load may have declared.
// No tensor is read here: a mean of tensors is left for the Reader to compute.

#include "costep/checkpoint/format/tree.h"

namespace costep::checkpoint::detail {

/// Who reads a checkpoint.
struct Audience {
  std::int64_t rank = 0;
  std::int64_t ranks = 1;
  std::int64_t saved_ranks = 1;

  /// At its own path each replaces the saved policy, and below only "refuse".
  Policies policies;

  /// The paths of what must be alike on all ranks. Where replicas that were
  /// meant to be averaged have been saved, these get the mean in any case.
  Paths replicas;

  /// The paths of random number generators. One rank's cannot show whether each
  /// of several ranks should have its own.
  Paths generators;

  /// Is no rank, and so has no value of its own to keep.
  bool is_outsider = false;
};

/// The node at `path` as one rank is to see it: without values by rank, but
/// perhaps with nodes tagged "mean", of a list of tensors, and "keep".
Json resolve(const Json& node, const std::string& path,
             const Audience& audience);

}  // namespace costep::checkpoint::detail
