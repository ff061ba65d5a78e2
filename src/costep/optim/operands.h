#pragma once

// The ways to update one parameter. Its *operands* are the parameter, its
// gradient and its state. A kernel takes them as they are if they lie alike in
// memory, without gaps. Otherwise CPU tensors are *staged*: copied into such
// memory, updated, and copied back. Whatever no kernel takes runs the same rule
// in ATen's operations.

#include <optional>

#include "costep/optim/param_state.h"
#include "costep/optim/rounding.h"

namespace costep::detail {

/// The tensors of one update.
struct UpdateOperands {
  const at::Tensor& param;
  const at::Tensor& grad;
  const ErasedRule& rule;
  const ParamState& state;
  Rounding rounding = {};
};

/// The master weights if there are any, or else `param`. As in the kernels, an
/// element of `param` that was assigned wins over its master.
at::Tensor exact_values(const at::Tensor& param, const ParamState& state);

/// How the kernels see a parameter of `dtype`, if they can update it.
std::optional<kernels::Format> format_of(c10::ScalarType dtype, bool master);

/// The operands as one run of elements, if they all lie in the same order and
/// without gaps. The parameter must be plain, on the CPU or on a GPU.
std::optional<kernels::Span> as_span(const UpdateOperands& operands,
                                     const Progress& now);

/// Updates operands of any layout on any device. A sparse gradient must be
/// coalesced, and only the rows that it names are updated.
void update_any(const Kernels& kernels, const UpdateOperands& operands,
                const Progress& now, double scale);

/// Updates operands that each are a span, and are of one rule, dtype and
/// device, in a number of ATen operations that does not grow with theirs.
void update_list(const Kernels& kernels, std::span<const UpdateOperands> list,
                 const Progress& now, double scale);

/// Updates dense operands under autograd.
void update_differentiably(const Kernels& kernels,
                           const UpdateOperands& operands, const Progress& now,
                           double scale);

/// The fused update of spans on the CPU, on the calling thread.
void update_spans(const Kernels& kernels, const ErasedRule& rule,
                  kernels::Format format,
                  const std::optional<kernels::Coding>& coding, double scale,
                  std::span<const kernels::Span> spans);

/// The squared norm of `scale` times gradients that update_any() takes.
double squared_norm_any(const Kernels& kernels, at::TensorList grads,
                        double scale);

}  // namespace costep::detail
