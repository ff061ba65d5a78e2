#pragma once

#include <optional>

namespace costep {

/// What may differ from one step to the next.
struct StepOptions {
  /// Multiplies the gradients, before clipping.
  double grad_scale = 1;

  /// The factor by which the loss was scaled. Gradients are divided by it, and
  /// the step is skipped if any of them is not finite.
  std::optional<double> loss_scale;

  /// The norm to clip by, in place of the norm of this optimizer's own scaled
  /// gradients: for a model that several optimizers share between them.
  std::optional<double> grad_norm;
};

/// What a step did.
struct StepResult {
  /// The gradients overflowed under `loss_scale`, so nothing has changed.
  bool skipped = false;

  /// The norm before clipping, if any gradient was subject to `max_grad_norm`.
  std::optional<double> grad_norm;
};

}  // namespace costep
