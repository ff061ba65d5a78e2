#include "costep/parallel/shard.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/GradMode.h>

#include <algorithm>

namespace costep::detail {
namespace {

/// The memory of a tensor without gaps, in one dimension.
at::Tensor flat_view(const at::Tensor& tensor) {
  return tensor.as_strided({tensor.numel()}, {1});
}

at::Tensor empty_in_layout(const at::Tensor& like, at::ScalarType dtype) {
  return at::empty_strided(like.sizes(), like.strides(), dtype);
}

bool is_per_element(std::string_view name, const ErasedRule& rule) {
  return name != "step" &&
         (rule.scalar_name == nullptr || name != rule.scalar_name);
}

}  // namespace

void Shard::bring_home() const {
  const at::Tensor& param = trainable.param;
  if (param.sizes() != home.sizes() || param.dtype() != home.dtype() ||
      !param.is_cpu()) {
    refuse("'", trainable.name, "' is ", param.toString(), param.sizes(),
           ", but was ", home.toString(), home.sizes(),
           " when it was wrapped; convert the model first");
  }
  if (param.const_data_ptr() != home.const_data_ptr() ||
      param.strides() != home.strides()) {
    const c10::NoGradGuard no_grad;
    // A copy first, in case the parameter is another view of its home.
    param.set_data(home.copy_(param.is_alias_of(home) ? param.clone() : param));
  }
}

void Shard::keep_part_of(const ParamState& whole, const ErasedRule& rule,
                         int rank) {
  NamedTensors tensors = whole.named(rule);
  for (auto& [name, tensor] : tensors) {
    if (is_per_element(name, rule)) {
      tensor = part(
          flat_view(empty_in_layout(home, tensor.scalar_type()).copy_(tensor)),
          rank);
    }
    tensor = tensor.clone();
  }
  state = ParamState::from_named(rule, tensors, index);
}

ParamState Shard::gather_state(const ErasedRule& rule,
                               const Group& channel) const {
  NamedTensors tensors = state.named(rule);
  for (auto& [name, tensor] : tensors) {
    if (!is_per_element(name, rule)) {
      tensor = tensor.clone();
      continue;
    }
    const at::Tensor whole = empty_in_layout(home, tensor.scalar_type());
    std::vector<at::Tensor> parts(channel.size());
    for (int rank = 0; rank < channel.size(); ++rank) {
      parts[rank] = part(flat_view(whole), rank);
    }
    channel.all_gather(parts, tensor);
    tensor = whole;
  }
  return ParamState::from_named(rule, tensors, index);
}

SharedBlock place_shards(const Group& channel, std::span<Shard> shards) {
  std::int64_t bytes = 0;
  for (const Shard& shard : shards) {
    bytes += padded_bytes(shard.trainable.param);
  }
  SharedBlock block = channel.allocate(bytes);
  const int ranks = channel.size();
  std::int64_t offset = 0;
  for (Shard& shard : shards) {
    const at::Tensor& param = shard.trainable.param;
    const std::int64_t lines = padded_bytes(param) / kLineBytes;
    const std::int64_t next_in_turn = offset / kLineBytes % ranks;
    shard.bounds = {0};
    for (int rank = 0; rank < ranks; ++rank) {
      const bool extra = (rank + ranks - next_in_turn) % ranks < lines % ranks;
      const std::int64_t share =
          (lines / ranks + (extra ? 1 : 0)) * kLineBytes / param.element_size();
      shard.bounds.push_back(
          std::min(shard.bounds.back() + share, param.numel()));
    }
    shard.home = block.tensor(offset, param.sizes(), shard.trainable.strides,
                              param.scalar_type());
    shard.flat = flat_view(shard.home);
    shard.own = shard.part(shard.flat, channel.rank());
    shard.bring_home();
    offset += padded_bytes(param);
  }
  return block;
}

void check_disjoint(std::span<const Shard> shards) {
  std::vector<const Trainable*> sorted;
  for (const Shard& shard : shards) {
    if (shard.trainable.param.numel() > 0) {
      sorted.push_back(&shard.trainable);
    }
  }
  const auto start = [](const Trainable* trainable) {
    return reinterpret_cast<std::uintptr_t>(trainable->param.const_data_ptr());
  };
  std::ranges::sort(sorted, {}, start);
  for (std::size_t i = 1; i < sorted.size(); ++i) {
    const at::Tensor& before = sorted[i - 1]->param;
    if (start(sorted[i - 1]) +
            at::detail::computeStorageNbytes(before.sizes(), before.strides(),
                                             before.itemsize()) >
        start(sorted[i])) {
      refuse("fuse_optimizer: '", sorted[i - 1]->name, "' and '",
             sorted[i]->name,
             "' share memory; tie weights by using one tensor for both");
    }
  }
}

}  // namespace costep::detail
