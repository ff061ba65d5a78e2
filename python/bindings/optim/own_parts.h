#pragma once

#include <span>

#include "bindings/optim/mirror.h"

namespace costep::python {

/// Where the parameters that `max_grad_norm` covers are only this rank's part
/// of a model, puts the norm over all parts into `options`. The mirror must be
/// up to date with `source`. Without `grads`, it measures each `.grad`.
void clip_across_ranks(Mirror& mirror, py::handle source,
                       std::span<const at::Tensor> grads, StepOptions& options);

}  // namespace costep::python
