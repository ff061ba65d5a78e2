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

/// The norms of `scale` times the gradients. The result does not depend on
/// which elements the caller goes on to update, so fusing changes no bit of it.
SquaredNorms squared_norms(const Kernels& kernels,
                           std::span<const Gradient> gradients, double scale,
                           Measured measured);

}  // namespace costep::detail
