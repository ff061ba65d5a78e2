#pragma once

#include <optional>

#include "costep/optim/param_state.h"

namespace costep::detail {

/// Which code updates CPU tensors; see COSTEP_ISA.
struct Kernels {
  kernels::Isa isa = kernels::choose_isa();
  bool aten = kernels::aten_requested();
};

/// The tensors of one update, all of one shape.
struct Operands {
  const at::Tensor& param;
  const at::Tensor& grad;
  const ErasedRule& rule;
  const ParamState& state;
};

/// How the kernels see a parameter of `dtype`, if they can update it.
std::optional<kernels::Format> format_of(c10::ScalarType dtype, bool master);

/// The operands as one run of elements, if they all lie in CPU memory in the
/// same order and without gaps.
std::optional<kernels::Span> as_span(const Operands& operands,
                                     const Progress& now);

/// Updates operands of any layout on any device. A sparse gradient must be
/// coalesced, and only the rows that it names are updated.
void update_any(const Kernels& kernels, const Operands& operands,
                const Progress& now, double scale);

/// The squared norm of `scale` times a gradient that update_any() takes.
double squared_norm_any(const Kernels& kernels, const at::Tensor& grad,
                        double scale);

}  // namespace costep::detail
