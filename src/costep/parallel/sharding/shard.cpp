#include "costep/parallel/sharding/shard.h"

#include <ATen/ops/empty_strided.h>

#include "costep/optim/inspect.h"

namespace costep::detail {
namespace {

bool lies_as(const at::Tensor& tensor, const Shard& shard) {
  bool alike = (is_plain(tensor) || is_plain_on_gpu(tensor)) &&
               tensor.sizes() == shard.trainable.sizes;
  for (std::size_t dim = 0; alike && dim < shard.trainable.sizes.size();
       ++dim) {
    alike = shard.trainable.sizes[dim] == 1 ||
            tensor.strides()[dim] == shard.trainable.strides[dim];
  }
  return alike;
}

}  // namespace

at::Tensor Shard::empty(const at::TensorOptions& options) const {
  return at::empty_strided(trainable.sizes, trainable.strides, options);
}

at::Tensor Shard::laid_out(const at::Tensor& tensor) const {
  if (!tensor.defined() || lies_as(tensor, *this)) {
    return tensor;
  }
  if (tensor.sizes() != trainable.sizes) {
    refuse("a tensor of shape ", tensor.sizes(), " does not belong to '",
           trainable.name, "', which was sharded with the shape ",
           at::IntArrayRef(trainable.sizes));
  }
  return empty(tensor.options().layout(at::kStrided))
      .copy_(tensor.layout() == at::kStrided ? tensor : tensor.to_dense());
}

at::Tensor Shard::run_of(const at::Tensor& tensor, int rank) const {
  const at::Tensor dense = laid_out(tensor);
  return dense.as_strided({elements_of(rank)}, {1},
                          dense.storage_offset() + bounds[rank]);
}

std::vector<at::Tensor> Shard::runs_of(const at::Tensor& tensor) const {
  std::vector<at::Tensor> runs(bounds.size() - 1);
  for (int rank = 0; rank < std::ssize(runs); ++rank) {
    runs[rank] = run_of(tensor, rank);
  }
  return runs;
}

void Shard::open(int rank, const at::Tensor& elsewhere) {
  const at::Tensor& param = trainable.param;
  if (!elsewhere.defined() && weights.defined() && weights.is_alias_of(param) &&
      weights.storage_offset() == param.storage_offset() &&
      weights.dtype() == param.dtype() && lies_as(param, *this)) {
    return;
  }
  const StateMode mode;
  weights = elsewhere.defined() ? elsewhere : laid_out(param.variable_data());
  own = run_of(weights, rank);
  if (elsewhere.defined()) {
    own.copy_(run_of(param, rank));
  }
}

void Shard::close() {
  const at::Tensor& param = trainable.param;
  if (!weights.is_alias_of(param)) {
    param.variable_data().copy_(std::exchange(weights, {}));
    own.reset();
  }
  param.unsafeGetTensorImpl()->bump_version();
  alike = now();
}

void Shard::cut(ParamState& state, int rank, bool all) const {
  if (all) {
    state = state.with_own_counters();
  }
  for (at::Tensor* each : state.per_element()) {
    if (each->defined() &&
        (each->sizes() != at::IntArrayRef(elements_of(rank)) ||
         (all && each->sizes() == trainable.sizes))) {
      const StateMode mode;
      *each = run_of(*each, rank).clone();
      state.renewed = true;
    }
  }
}

}  // namespace costep::detail
