#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace costep::detail {

using TensorMap = std::function<at::Tensor(const at::Tensor&)>;

/// Whether autograd would record an operation on `x` now.
bool is_tracked(const at::Tensor& x);

/// Applies the linear `map` as one node of the autograd graph. `adjoint` is its
/// backward and, by being differentiable itself, gives every higher order.
///
/// With `forced` the node is recorded even if `x` needs no gradient, because
/// another rank's does and will wait for this rank in backward.
at::Tensor apply_linear(const at::Tensor& x, bool forced, const TensorMap& map,
                        TensorMap adjoint);

/// Has `translate` called while an exception from an adjoint is being handled.
/// It may throw another in its place, as a language binding must for the type
/// to survive the autograd engine.
void translate_adjoint_errors(void (*translate)());

}  // namespace costep::detail
