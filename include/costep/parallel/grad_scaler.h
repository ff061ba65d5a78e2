#pragma once

#include <cstdint>

#include "costep/checkpoint/value.h"
#include "costep/optim/optimizer.h"

namespace costep {

/// The options of a GradScaler.
struct GradScalerOptions {
  double init_scale = 65536;
  double growth_factor = 2;
  double backoff_factor = 0.5;
  std::int64_t growth_interval = 2000;  ///< in updates without an overflow
  bool enabled = true;
};

/// Scales the loss so that half-precision gradients do not underflow, and skips
/// the steps in which they overflow. Replicas skip alike, fused or not.
///
///     scaler.scale(loss).backward();
///     scaler.step(optimizer);
///     scaler.update();
class GradScaler {
 public:
  /// Refuses options that are out of range.
  explicit GradScaler(const GradScalerOptions& options = {});

  /// The loss times the scale, in float32 or wider.
  at::Tensor scale(const at::Tensor& loss) const;

  /// Steps on the unscaled gradients, unless they have overflowed. `.grad`
  /// stays scaled, so clip with `max_grad_norm`. `Stepper` is an Optimizer, or
  /// anything else with its step().
  template <class Stepper>
    requires requires(Stepper& stepper) { stepper.step(StepOptions{}); }
  StepResult step(Stepper& optimizer) {
    if (!options_.enabled) {
      return optimizer.step();
    }
    const StepResult result = optimizer.step({.loss_scale = get_scale()});
    stepped_ = true;
    overflowed_ |= result.skipped;
    return result;
  }

  /// Adjusts the scale, once all optimizers have stepped.
  void update();

  /// The present scale, or 1 if disabled.
  double get_scale() const { return options_.enabled ? scale_ : 1; }

  /// The state, under the names that torch.amp.GradScaler uses.
  checkpoint::Value state_dict() const;
  void load_state_dict(const checkpoint::Value& saved);

 private:
  GradScalerOptions options_;
  float scale_;  // as in PyTorch, which keeps it from growing without bound
  std::int64_t good_updates_ = 0;
  bool stepped_ = false;
  bool overflowed_ = false;
};

}  // namespace costep
