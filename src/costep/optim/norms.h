#pragma once

#include "costep/optim/operands.h"

namespace costep::detail {

using kernels::SquaredNorms;

/// A gradient, or a part of one, of parameter number `index`.
struct Gradient {
  const ParamGroup* group;
  at::Tensor values;
  std::size_t index = 0;
};

/// The norms of `scale` times the gradients. Its bits depend on those alone,
/// and not on which of their elements the caller goes on to update.
SquaredNorms squared_norms(const Kernels& kernels,
                           std::span<const Gradient> gradients, double scale,
                           Measured measured);

}  // namespace costep::detail
