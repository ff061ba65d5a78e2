#pragma once

#include "costep/optim/applied.h"
#include "costep/optim/core.h"
#include "costep/parallel/ddp/reducer.h"

namespace costep::detail {

/// When a fused update runs.
enum class Timing : std::uint8_t {
  kInStep,
  kInBackward,  ///< and step() follows, which lets misuse be seen
  kUnattended,  ///< in backward, as after apply_optimizer_in_backward
};

/// An optimizer that is to be fused.
struct Fusion {
  std::shared_ptr<OptimizerCore> core;
  Timing timing = Timing::kInStep;
  bool shard_gradients = false;  ///< which the other timings imply
  std::int64_t period = 1;       ///< the passes that make an unattended update

  /// Called around an update that no call of step() has asked for.
  PassCallbacks callbacks;

  bool scatters() const { return shard_gradients || timing != Timing::kInStep; }
};

/// Refuses an optimizer that cannot be fused so, and otherwise returns what the
/// ranks must agree on.
std::vector<std::string> check_fusion(const Fusion& fusion,
                                      const Reducer& reducer);

/// Lets an idle rank repeat the steps of an optimizer while `owner` lives.
void enrol_steps(Joiner& joiner, const Fusion& fusion,
                 std::weak_ptr<void> owner);

/// Shares the optimizer's update out among the ranks, or makes it ordinary
/// again, with the whole state. All ranks call these.
void fuse(const std::shared_ptr<Reducer>& reducer, const Fusion& fusion);
void unfuse(Reducer& reducer, OptimizerCore& core);

/// The placements that fuse() chooses from. The second replaces a
/// ZeroRedundancyOptimizer's until it is unfused.
void place_fused(OptimizerCore& core, const Reducer& reducer);
void place_scattered(const std::shared_ptr<Reducer>& reducer,
                     const Fusion& fusion);

/// Shards the state of `core` by element over the ranks of `joiner`, all of
/// which call this. Gradients are taken from `.grad`, as averaged already.
void place_zero(OptimizerCore& core, std::shared_ptr<Joiner> joiner);

}  // namespace costep::detail
