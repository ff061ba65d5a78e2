#pragma once

// The contract of a rule that needs a whole tensor at a time, as one does that
// multiplies matrices. It has kName, lr, options(f) and slots() as in rule.h,
// and in place of Update<T>
//
//   update(tensor)      changes a WholeTensor in place, with ATen's operations.
//                       It may take a std::span of them instead, and then gets
//                       several of one shape, dtype and device at once.
//
// It may add maximize, conflict() and kCountsSteps, and
//
//   shape(slot, sizes)  the shape of that slot for a parameter of `sizes`, or
//                       nothing if it has none. By default it is `sizes`;
//   refusal(sizes)      why it cannot take such a parameter, or nullptr;
//   cost(sizes)         the work of an update, by default the element count.
//
// `sizes` are Extents, and a shape is a std::optional<Shape>.
//
// Where ranks share out an update, each tensor has one owner, chosen so that
// the ranks' costs are even.

#include <ATen/core/Tensor.h>

#include <optional>

#include "costep/rules/rule.h"

namespace costep {

/// One parameter's tensors. They are contiguous, and float32 or float64 however
/// they are stored.
struct WholeTensor {
  at::Tensor param;
  std::array<at::Tensor, kMaxSlots> state;  ///< undefined where unused
  Progress now;
  at::ScalarType stored_as;  ///< the dtype that keeps it between steps

  /// The gradient, after clipping and scaling. Do not change it.
  at::Tensor grad() const {
    return scale == 1 ? unscaled_grad : unscaled_grad.mul(scale);
  }

  /// Its two factors, for a rule that can spare that copy.
  at::Tensor unscaled_grad;
  double scale = 1;
};

}  // namespace costep
