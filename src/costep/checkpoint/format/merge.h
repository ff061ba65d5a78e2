#pragma once

#include "costep/checkpoint/format/tree.h"

namespace costep::checkpoint::detail {

/// The short name of the file that `rank` writes.
std::string file_of_rank(std::size_t rank);

/// The tree of a whole job.
struct Merged {
  Json tree;
  Json::Array keys;  ///< for each rank, the keys of the pieces that it writes
};

/// Joins the ranks' trees. What is equal on all that have it is kept once,
/// shards become tensors, and the rest is kept for each rank. The pieces that
/// have no file yet are divided among the ranks that hold them.
/// `generators` are as in Audience. `staged` has the paths of the models whose
/// names differ between the ranks.
Merged merge(std::vector<Json> trees, const Policies& policies,
             const Paths& generators, const Paths& staged);

}  // namespace costep::checkpoint::detail
