#pragma once

#include "costep/averaging/diloco.h"
#include "costep/optim/param_state.h"

namespace costep {

/// What is kept for one parameter; half precision is kept in float32.
struct DiLoCoAverager::Track {
  at::Tensor global;
  detail::ParamState outer;
  at::Tensor residual;
  at::Tensor change;     ///< the mean that is not yet applied, if any
  std::int64_t due = 0;  ///< the step that applies it
  Work work;             ///< writes `change` and `residual`
};

}  // namespace costep
