#pragma once

#include "costep/optim/core.h"
#include "costep/parallel/sharding/shard.h"

namespace costep::detail {

/// Keeps the state of a sharded update in the memory that its ranks share, so
/// that any of them can read all of it without the others' help.
///
/// A rank writes its runs only between two barriers of a step, so they hold
/// still whenever a peer is outside step(). Two readers could still see them
/// change: a forked child, and a rank whose peer has died in a step. For those
/// each rank counts its writes in a sequence lock, which is odd during one.
class SharedState {
 public:
  /// All ranks call these, around each update. The second moves any state that
  /// is new into shared memory.
  void begin_writing(const Group& channel);
  void end_writing(const Group& channel, std::span<const Shard> shards,
                   OptimizerCore& core);

  /// Replaces the runs in `core.states` with a private copy of the whole.
  void read(std::span<const Shard> shards, OptimizerCore& core) const;

 private:
  /// The place of one tensor's runs.
  struct Home {
    SharedBlock block;
    std::vector<std::int64_t> offsets;  ///< into each rank's copy of the block
    at::Tensor run;
  };

  std::vector<std::array<Home, kMaxSlots + 1>> homes_;  // by shard
  std::uint64_t writes_ = 0;
  SharedBlock counter_;  // last, so that it is the first to be given back
};

}  // namespace costep::detail
