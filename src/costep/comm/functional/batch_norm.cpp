#include <ATen/OpMathType.h>
#include <ATen/ops/addcmul.h>
#include <ATen/ops/cat.h>
#include <c10/core/GradMode.h>

#include "costep/comm/functional.h"

namespace costep::functional {
namespace {

void update_statistics(const BatchNormState& state, const at::Tensor& mean,
                       const at::Tensor& unbiased) {
  const c10::NoGradGuard no_grad;
  double share = state.momentum.value_or(0);
  if (state.num_batches_tracked.defined()) {
    state.num_batches_tracked.add_(1);
    if (!state.momentum) {
      share = 1 / state.num_batches_tracked.item<double>();
    }
  }
  if (state.running_mean.defined()) {
    state.running_mean.lerp_(mean.to(state.running_mean.dtype()), share);
    state.running_var.lerp_(unbiased.to(state.running_var.dtype()), share);
  }
}

}  // namespace

// The variance is that of the centred values, which loses no digits when the
// mean is large. Autograd derives the backward pass from the two all-reduces.
at::Tensor sync_batch_norm(const at::Tensor& x, const BatchNormState& state,
                           const Group& group) {
  if (x.dim() < 2 || !x.is_floating_point()) {
    detail::refuse("SyncBatchNorm needs floating-point input of at least two ",
                   "dimensions, but got ", x.scalar_type(), x.sizes());
  }
  const std::int64_t channels = x.size(1);
  for (const at::Tensor* own : {&state.weight, &state.running_mean}) {
    if (own->defined() && own->numel() != channels) {
      detail::refuse("SyncBatchNorm has ", own->numel(),
                     " channels, but its input has shape ", x.sizes());
    }
  }
  std::vector<std::int64_t> others{0};
  std::vector<std::int64_t> per_channel{1, channels};
  std::int64_t own_count = x.size(0);
  for (std::int64_t dim = 2; dim < x.dim(); ++dim) {
    others.push_back(dim);
    per_channel.push_back(1);
    own_count *= x.size(dim);
  }
  const at::Tensor wide = x.to(at::toOpMathType(x.scalar_type()));
  const auto spread = [&](const at::Tensor& values) {
    return values.to(wide.dtype()).view(per_channel);
  };

  const at::Tensor own_sums = wide.sum(others).to(at::kDouble);
  const at::Tensor sums =
      all_reduce(at::cat({own_sums, own_sums.new_full({1}, own_count)}),
                 ReduceOp::kSum, group);
  const at::Tensor count = sums[channels].detach();
  if (own_count < 2 && count.item<double>() < 2) {
    detail::refuse("SyncBatchNorm needs more than one value for each channel");
  }
  const at::Tensor mean = sums.slice(0, 0, channels).div(count);
  const at::Tensor centred = wide.sub(spread(mean));
  const at::Tensor squares = all_reduce(
      centred.square().sum(others).to(at::kDouble), ReduceOp::kSum, group);
  update_statistics(state, mean, squares.detach().div(count.sub(1)));

  at::Tensor scale = squares.div(count).add(state.eps).rsqrt();
  if (state.weight.defined()) {
    scale = scale.mul(state.weight);
  }
  return (state.bias.defined()
              ? at::addcmul(spread(state.bias), centred, spread(scale))
              : centred.mul(spread(scale)))
      .to(x.scalar_type());
}

}  // namespace costep::functional
