#pragma once

#include "costep/optim/gpu_step.h"

namespace costep::detail {

/// Which code updates an optimizer's tensors; see COSTEP_ISA.
struct Kernels {
  kernels::Isa isa = kernels::choose_isa();
  bool aten = kernels::aten_requested();

  /// Only while a GPU's kernels are being checked.
  bool trusts_gpu = false;

  /// Whether a checked kernel updates `group`'s tensors that are like `param`.
  /// The first call for a family of kernels on a device runs that check.
  bool has_gpu_kernel(const ParamGroup& group, const at::Tensor& param) const;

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

}  // namespace costep::detail
