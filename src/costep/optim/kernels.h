#pragma once

#include "costep/optim/gpu_step.h"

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

}  // namespace costep::detail
