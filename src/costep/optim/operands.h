#pragma once

#include <optional>

#include "costep/optim/gpu_step.h"
#include "costep/optim/param_state.h"

namespace costep::detail {

/// Which code updates an optimizer's tensors; see COSTEP_ISA and
/// COSTEP_GPU_KERNELS.
struct Kernels {
  kernels::Isa isa = kernels::choose_isa();
  bool aten = kernels::aten_requested();
  bool gpu = kernels::gpu::requested();

  /// The last step, if it did not wait. Copies of this object share it.
  std::shared_ptr<std::shared_ptr<PendingStep>> last =
      std::make_shared<std::shared_ptr<PendingStep>>();

  /// Makes the step counts true. Call it before reading them outside a Step.
  void settle() const {
    if (*last) {
      (*last)->settle();
      last->reset();
    }
  }
};

/// The tensors of one update, all of one shape.
struct UpdateOperands {
  const at::Tensor& param;
  const at::Tensor& grad;
  const ErasedRule& rule;
  const ParamState& state;
};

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

/// The squared norm of `scale` times gradients that update_any() takes.
double squared_norm_any(const Kernels& kernels, at::TensorList grads,
                        double scale);

}  // namespace costep::detail
