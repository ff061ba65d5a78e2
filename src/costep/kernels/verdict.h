#pragma once

// How unscaling, clipping and overflow decide a step, on the host or on a GPU.

#include <cmath>
#include <limits>

#include "costep/rules/rule.h"

namespace costep::kernels {

/// The squared gradient norms of the groups that clip and of those that do not.
struct SquaredNorms {
  double clipped = 0;
  double other = 0;
};

/// What the gradients mean for a step.
struct Verdict {
  SquaredNorms norms;
  double scale = 1;  ///< of the gradients, before clipping
  double norm = 0;   ///< the one to clip by
  bool skipped = false;
};

/// What is known of a step before its gradients are read.
struct Terms {
  double scale = 1;
  bool skips_overflow = false;
  bool has_norm = false;
  double norm = 0;

  /// A gradient scaler's numbers, or null, in the memory of whoever judges.
  const float* divisor = nullptr;
  const float* found_inf = nullptr;

  COSTEP_HOST_DEVICE double whole_scale() const {
    return divisor != nullptr ? scale / *divisor : scale;
  }

  /// `norms` are those of the gradients times whole_scale().
  COSTEP_HOST_DEVICE Verdict judge(const SquaredNorms& norms) const {
    const bool overflowed =
        skips_overflow && !std::isfinite(norms.clipped + norms.other + norm);
    return {norms, whole_scale(), has_norm ? norm : std::sqrt(norms.clipped),
            overflowed || (found_inf != nullptr && *found_inf != 0)};
  }
};

/// How one parameter group scales its gradients.
struct Scaling {
  double max_norm = std::numeric_limits<double>::infinity();
  bool maximize = false;

  COSTEP_HOST_DEVICE double factor(const Verdict& verdict) const {
    // What torch.nn.utils.clip_grad_norm_ adds to the norm before dividing.
    constexpr double kNormEps = 1e-6;
    double scale = verdict.scale;
    if (std::isfinite(max_norm)) {
      // In this order a NaN passes through, as it does in clip_grad_norm_.
      const double ratio = max_norm / (verdict.norm + kNormEps);
      scale *= ratio > 1 ? 1 : ratio;
    }
    return maximize ? -scale : scale;
  }
};

}  // namespace costep::kernels
