#pragma once

// Apart from parallel.h, because LibTorch's modules are slow to compile.

#include <torch/nn/modules/batchnorm.h>

#include "costep/comm/functional.h"

namespace costep {

/// The module behind SyncBatchNorm.
class SyncBatchNormImpl
    : public torch::nn::BatchNormImplBase<1, SyncBatchNormImpl> {
 public:
  SyncBatchNormImpl(const torch::nn::BatchNormOptions& norm, Group group)
      : BatchNormImplBase(norm), group_(std::move(group)) {}

  /// In training mode every rank calls this. In evaluation one may alone.
  // NOLINTNEXTLINE(*-shadowing-base-method): a holder calls it by name
  at::Tensor forward(const at::Tensor& x) {
    if (!is_training() || group_.size() == 1) {
      return BatchNormImplBase::forward(x);
    }
    return functional::sync_batch_norm(
        x,
        {weight, bias, running_mean, running_var, num_batches_tracked,
         options.momentum(), options.eps()},
        group_);
  }

 protected:
  void _check_input_dim(const at::Tensor& /*x*/) override {}

 private:
  Group group_;
};

/// Batch normalisation by the statistics of all ranks' batches, on any device
/// and for input of two or more dimensions: `SyncBatchNorm norm(64, world)`.
TORCH_MODULE(SyncBatchNorm);

}  // namespace costep
