#include "costep/parallel/sharding/shard.h"

#include <ATen/ops/empty_strided.h>
#include <c10/util/strides.h>

#include "costep/kernels/coding/coding.h"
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

bool is_row_major(const Trainable& trainable) {
  const c10::DimVector dense = c10::contiguous_strides(trainable.sizes);
  for (std::size_t dim = 0; dim < dense.size(); ++dim) {
    if (trainable.sizes[dim] > 1 && trainable.strides[dim] != dense[dim]) {
      return false;
    }
  }
  return true;
}

bool has_whole_blocks(const Shard& shard) {
  return is_row_major(shard.trainable) &&
         std::ranges::all_of(shard.bounds, [&](std::int64_t bound) {
           return bound % kernels::kBlock == 0 || bound == shard.bounds.back();
         });
}

}  // namespace

bool Shard::suits(const ParamGroup& group) const {
  for (int k = 0; whole_rule && k < kMaxSlots &&
                  group.rule.erased().slots[k].name != nullptr;
       ++k) {
    if (whole_rule->erased().shape(k, trainable.sizes) !=
        group.rule.erased().shape(k, trainable.sizes)) {
      return false;
    }
  }
  return group.state_dtype == at::kChar
             ? has_whole_blocks(*this)
             : !may_dither(group) || is_row_major(trainable);
}

void Shard::for_each_tensor(
    ParamState& state,
    c10::function_ref<void(int, at::Tensor&, const Shard&)> visit) const {
  for (int k = -1; at::Tensor* tensor : state.per_element()) {
    const int slot = k++;
    if (!tensor->defined()) {
      continue;
    }
    const at::ScalarType dtype = tensor->scalar_type();
    if (slot < 0 || (dtype != at::kChar && !whole_rule)) {
      visit(k, *tensor, *this);
      continue;
    }
    if (dtype == at::kChar && !has_whole_blocks(*this)) {
      refuse("the state of '", trainable.name, "' is in 8 bits, but it was ",
             "sharded for another state_dtype; use load_state_dict");
    }
    Shard own_form{trainable, {0}};
    for (int rank = 0; rank + 1 < std::ssize(bounds); ++rank) {
      Run part = run(rank).of_slot(whole_rule ? &whole_rule->erased() : nullptr,
                                   slot, dtype);
      own_form.bounds.push_back(part.end);
      own_form.trainable.sizes = std::move(part.sizes);
      own_form.trainable.strides = std::move(part.strides);
    }
    visit(k, *tensor, own_form);
  }
}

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
  const auto is_param = [&](const at::Tensor& view) {
    return view.defined() && view.is_alias_of(param) &&
           view.storage_offset() == param.storage_offset() &&
           view.dtype() == param.dtype() && lies_as(param, *this);
  };
  const StateMode mode;
  if (elsewhere.defined() ? !elsewhere.is_same(weights) : !is_param(weights)) {
    weights = laid_out(elsewhere.defined() ? elsewhere : param.variable_data());
    own_run = run(rank);
    own = run_of(weights, rank);
  }
  if (elsewhere.defined()) {
    if (!is_param(home)) {
      home = param.variable_data();
      own_at_home = run_of(home, rank);
    }
    own.copy_(own_at_home);
  }
}

void Shard::close() {
  const at::Tensor& param = trainable.param;
  if (!weights.is_alias_of(param)) {
    param.variable_data().copy_(weights);
    if (is_temporary()) {
      weights.reset();
      own.reset();
    }
  }
  param.unsafeGetTensorImpl()->bump_version();
  alike = now();
}

void Shard::cut(ParamState& state, int rank, bool all) const {
  if (all) {
    state = state.with_own_counters();
  }
  for_each_tensor(state, [&](int, at::Tensor& each, const Shard& form) {
    if (each.sizes() != at::IntArrayRef(form.elements_of(rank)) ||
        (all && each.sizes() == form.trainable.sizes)) {
      const StateMode mode;
      each = form.run_of(each, rank).clone();
      state.renewed = true;
    }
  });
}

}  // namespace costep::detail
