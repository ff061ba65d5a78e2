// costep's own back ends keep equal values as they are. NCCL rounds each term
// and each partial sum to the tensor's type, so weights would drift with every
// averaging. There the ranks only move values: each gets a slice from all,
// takes its mean, and hands that back. An all-reduce sends as many bytes.

#include "costep/averaging/exact_mean.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/view_as_real.h>
#include <c10/core/InferenceMode.h>

#include "costep/comm/group_state.h"

namespace costep::detail {
namespace {

/// Bounds the temporaries.
constexpr std::int64_t kWindowElements = 1 << 23;

void average_window(const Group& group, const at::Tensor& window) {
  const std::int64_t size = group.size();
  const std::int64_t spare = (size - window.numel() % size) % size;
  const at::Tensor padded =
      spare == 0 ? window : at::cat({window, window.new_zeros({spare})});
  const at::Tensor slices = padded.new_empty({size, padded.numel() / size});
  group.all_to_all_single(slices, padded.view_as(slices));
  const at::Tensor mean =
      slices.sum(0, false, at::toOpMathType(slices.scalar_type()))
          .div(size)
          .to(slices.dtype());
  group.all_gather_single(padded, mean.clamp(slices.amin(0), slices.amax(0)));
  if (spare != 0) {
    window.copy_(padded.narrow(0, 0, window.numel()));
  }
}

}  // namespace

void average_in_place(const Group& group, at::TensorList tensors) {
  if (tensors[0].is_cpu() || tensors[0].layout() != at::kStrided ||
      state_of(group).direct() == nullptr) {
    tensors.size() == 1 ? group.all_reduce(tensors[0], ReduceOp::kAvg)
                        : group.all_reduce_coalesced(tensors, ReduceOp::kAvg);
    return;
  }
  const c10::InferenceMode writes_any_tensor;
  std::vector<at::Tensor> targets;
  std::vector<at::Tensor> vectors;
  for (const at::Tensor& tensor : tensors) {
    const at::Tensor data = tensor.variable_data();
    targets.push_back(data.is_complex() ? at::view_as_real(data) : data);
    vectors.push_back(targets.back().reshape({-1}));
  }
  const at::Tensor all =
      vectors.size() == 1 ? vectors[0].contiguous() : at::cat(vectors);
  for (const at::Tensor& window : all.split(kWindowElements)) {
    average_window(group, window);
  }
  if (!all.is_alias_of(targets[0])) {
    for (std::int64_t at = 0; at::Tensor& vector : vectors) {
      const at::Tensor& target = targets[&vector - vectors.data()];
      vector = all.narrow(0, at, target.numel()).view(target.sizes());
      at += target.numel();
    }
    at::_foreach_copy_(targets, vectors);
  }
}

}  // namespace costep::detail
