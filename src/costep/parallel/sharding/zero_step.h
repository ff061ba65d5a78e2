#pragma once

#include "costep/parallel/join/quorum.h"
#include "costep/parallel/sharding/sharded.h"

namespace costep::detail {

/// A sharded update whose gradients are in `.grad`, averaged already.
class ZeroStep final : public Sharded {
 public:
  ZeroStep(const Group& channel, const OptimizerCore& core, Division division)
      : Sharded(channel, core, std::move(division)) {}

  const char* description() const override {
    return "a ZeroRedundancyOptimizer";
  }
  StepResult step(OptimizerCore& core, const StepOptions& options) override;
  void forget_gradients(OptimizerCore& /*core*/) override {}

  /// The step itself. Absent ranks take the root's settings and gradients.
  StepResult run(OptimizerCore& core, StepOptions options,
                 const Quorum& quorum);

 private:
  Source source_of(const Shard& shard) const override;
};

/// Whether a DistributedDataParallel averages the gradient of `param`.
bool is_wrapped(const at::Tensor& param);

/// Calls the quorum for a step of `core`, if the wrapper of `param` is in a
/// join(). Refuses if a rank is absent that cannot shadow the step, as none can
/// where `core` is null.
Quorum announce_zero_step(const at::Tensor& param, const OptimizerCore* core);

/// An absent rank's part in that step.
void shadow_zero_step(const JoinState& join_state, const Quorum& quorum);

}  // namespace costep::detail
