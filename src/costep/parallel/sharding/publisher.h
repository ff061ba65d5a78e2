#pragma once

#include <map>

#include "costep/parallel/sharding/shard.h"

namespace costep::detail {

/// Brings each rank's run of the shards' `weights` to all the other ranks.
///
/// Ranks that share memory go in rounds: each copies the next part of its runs
/// into a slot that fits the cache, and after a barrier copies its peers' slots
/// out. Rounds alternate between two slots, so the next barrier frees each.
/// Other ranks all-gather.
class Publisher {
 public:
  explicit Publisher(Group channel) : channel_(std::move(channel)) {}

  /// All ranks call this, with the same shards. In shared memory it includes a
  /// barrier even if there are none.
  void publish(std::span<Shard* const> shards);

 private:
  /// The views for one all-gather, which last while its shards' weights do.
  struct Plan {
    std::vector<at::Tensor> weights;
    std::vector<at::Tensor> rows;  // by rank
    // The runs, and their places in `rows`: [0] this rank's, [1] the others'.
    std::array<std::vector<at::Tensor>, 2> runs;
    std::array<std::vector<at::Tensor>, 2> places;
  };

  void through_shared_memory(std::span<Shard* const> shards);
  void all_gather(std::span<Shard* const> shards);
  Plan plan_for(std::span<Shard* const> shards);

  Group channel_;
  SharedBlock slots_;
  std::int64_t rounds_ = 0;
  std::map<std::size_t, Plan> plans_;  // by their first parameter
  at::Tensor room_;                    // for the rows of any plan
};

}  // namespace costep::detail
