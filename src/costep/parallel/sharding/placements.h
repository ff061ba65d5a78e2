#pragma once

// The three uses of a ShardedUpdate.
//
//              .grad after backward    the state is divided among
//   fused      the average             the ranks that share memory
//   scattered  sealed                  all ranks
//   ZeRO       untouched               all ranks

#include "costep/parallel/ddp/reducer.h"
#include "costep/parallel/sharding/fuse.h"
#include "costep/parallel/sharding/sharded_update.h"

namespace costep::detail {

/// It finds its wrappers in regroup(): those whose Joiner has the optimizer.
std::shared_ptr<Placement> make_fused();

/// Replaces the optimizer's placement, if it has one, until it is unfused.
void place_scattered(const std::shared_ptr<Reducer>& reducer,
                     const Fusion& fusion);

/// What the placements share that divide the state among all ranks.
class DividedPlacement : public Placement {
 public:
  void consolidate(OptimizerCore& core, std::optional<int> to) final;
  void adopt_state(OptimizerCore& /*core*/, bool whole) final {
    whole_ = whole;
  }
  std::optional<StateShard> shard_of(const OptimizerCore& core,
                                     std::size_t index) const final;
  void require_local_update(OptimizerCore& core) final;

 protected:
  explicit DividedPlacement(const Group& channel) : update_(channel) {}

  /// Comes before an update, and ends a consolidation.
  void cut_state(OptimizerCore& core);

  /// Refuses, on every rank, unless all have the same `fingerprint`.
  void agree(std::uint64_t fingerprint, const Settings& settings) const;

  StepResult run(OptimizerCore& core, const Settings& settings,
                 GradientSource source);

  ShardedUpdate update_;
  bool whole_ = true;  // whether `core.states` is
};

/// Refuses parameters that share memory, since two owners would update it.
void refuse_overlaps(std::span<const ParamGroup> groups);

}  // namespace costep::detail
