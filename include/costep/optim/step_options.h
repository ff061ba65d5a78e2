#pragma once

#include <ATen/core/TensorBase.h>

#include <memory>
#include <optional>

namespace costep {

namespace detail {
struct PendingStep;
}

/// What may differ from one step to the next.
struct StepOptions {
  /// Multiplies the gradients, before clipping.
  double grad_scale = 1;

  /// The factor by which the loss was scaled. Gradients are divided by it, and
  /// the step is skipped if any of them is not finite.
  std::optional<double> loss_scale = std::nullopt;

  /// The norm to clip by, in place of the norm of this optimizer's own scaled
  /// gradients: for a model that several optimizers share between them.
  std::optional<double> grad_norm = std::nullopt;

  /// What torch.amp.GradScaler hands over, one number each: gradients are
  /// divided by the first, and the step is skipped unless the second is zero.
  at::TensorBase scaler_scale = {};
  at::TensorBase found_inf = {};

  /// Lets a step in the GPU kernels return before the host knows its result.
  bool non_blocking = false;
};

/// What a step did.
struct StepResult {
  /// The gradients overflowed under `loss_scale`, so nothing has changed.
  bool skipped = false;

  /// The norm before clipping, if any gradient was subject to `max_grad_norm`.
  std::optional<double> grad_norm;

  /// Set in place of the above if a `non_blocking` step has not waited for
  /// them.
  std::shared_ptr<detail::PendingStep> pending;

  /// This result, with nothing pending.
  StepResult wait() const;
};

}  // namespace costep
