#include "costep/parallel/sharding/shard.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/core/GradMode.h>

#include <algorithm>

#include "costep/base/streams.h"
#include "costep/parallel/broadcast.h"

namespace costep::detail {
namespace {

at::Tensor empty_in_layout(const at::Tensor& like, at::ScalarType dtype) {
  return at::empty_strided(like.sizes(), like.strides(),
                           like.options().dtype(dtype));
}

bool is_per_element(std::string_view name, const ErasedRule& rule) {
  return name != "step" &&
         (rule.scalar_name == nullptr || name != rule.scalar_name);
}

/// Makes `param` lie in `home`. Where it can, this moves the Storage, so that
/// views follow. One that is not resizable may be known to NumPy by address.
void move_to(const at::Tensor& home, const at::Tensor& param) {
  const c10::Storage& storage = param.storage();
  if (!param.is_cpu() || !storage.resizable() || param.numel() == 0 ||
      storage.nbytes() != param.nbytes() || param.strides() != home.strides() ||
      param.is_conj() || param.is_neg()) {
    param.set_data(lend(home));
    return;
  }
  storage.set_data_ptr_noswap(c10::InefficientStdFunctionContext::makeDataPtr(
      home.data_ptr(), [home](void*) {}, home.device()));
}

/// One all-gather, in which each rank sends `bytes`, padding included.
void gather_batch(const Group& channel, std::span<Shard* const> shards,
                  std::int64_t bytes) {
  const at::Tensor all = at::empty(
      {channel.size(), bytes}, shards.front()->home.options().dtype(at::kByte));
  std::vector<at::Tensor> parts;
  std::vector<at::Tensor> places;
  // Lists a rank's parts and their places in `all`, and returns its padding.
  const auto list = [&](int rank) {
    std::int64_t offset = 0;
    const at::Tensor row = all[rank];
    for (const Shard* shard : shards) {
      if (shard->elements_of(rank) > 0) {
        parts.push_back(shard->part(shard->flat, rank).view(at::kByte));
        places.push_back(row.narrow(0, offset, parts.back().numel()));
        offset += parts.back().numel();
      }
    }
    return row.slice(0, offset);
  };
  list(channel.rank()).zero_();
  if (!parts.empty()) {
    at::_foreach_copy_(std::exchange(places, {}), std::exchange(parts, {}));
  }
  channel.all_gather_single(all.view(-1), all[channel.rank()]);
  for (int rank = 0; rank < channel.size(); ++rank) {
    if (rank != channel.rank()) {
      list(rank);
    }
  }
  if (!parts.empty()) {
    at::_foreach_copy_(parts, places);
  }
}

at::Tensor home_on_gpu(const Trainable& trainable) {
  const at::Tensor& param = trainable.param;
  return param.strides() == trainable.strides && !param.is_conj() &&
                 !param.is_neg()
             ? param.variable_data()
             : at::empty_strided(param.sizes(), trainable.strides,
                                 param.options());
}

}  // namespace

void Shard::bring_home() const {
  const at::Tensor& param = trainable.param;
  if (param.sizes() != home.sizes() || param.dtype() != home.dtype() ||
      param.device() != home.device()) {
    refuse("'", trainable.name, "' is ", param.toString(), param.sizes(),
           ", but was ", home.toString(), home.sizes(),
           " when it was wrapped; convert the model first");
  }
  if (param.const_data_ptr() != home.const_data_ptr() ||
      param.strides() != home.strides()) {
    const c10::NoGradGuard no_grad;
    // A copy first, in case the parameter is another view of its home.
    move_to(home.copy_(param.clone()), param);
  }
}

at::Tensor Shard::flatten(const at::Tensor& tensor) const {
  const at::Tensor dense =
      tensor.layout() == at::kStrided ? tensor : tensor.to_dense();
  if (dense.sizes() != home.sizes()) {
    refuse("a tensor of shape ", dense.sizes(), " does not belong to '",
           trainable.name, "', which has ", home.sizes());
  }
  const bool fits = dense.strides() == home.strides() &&
                    dense.device() == home.device() && !dense.is_conj() &&
                    !dense.is_neg();
  return flat_view(
      fits ? dense : empty_in_layout(home, dense.scalar_type()).copy_(dense));
}

void Shard::share_new_state() {
  if (home.is_cpu() || !std::exchange(state.renewed, false)) {
    return;
  }
  const c10::Stream stream = current_stream(home.device());
  record_use(state.master, stream);
  for (const at::Tensor& slot : state.slots) {
    record_use(slot, stream);
  }
}

ParamState Shard::part_of(const ParamState& whole, const ErasedRule& rule,
                          int rank) const {
  NamedTensors tensors = whole.named(rule);
  for (auto& [name, tensor] : tensors) {
    tensor = is_per_element(name, rule)
                 ? part(flatten(tensor.detach()), rank).clone()
                 : at::scalar_tensor(tensor.item(), at::kFloat);
  }
  return ParamState::from_named(rule, tensors, index);
}

ParamState Shard::gather_state(const ErasedRule& rule, const Group& channel,
                               std::optional<int> to) const {
  NamedTensors tensors = state.named(rule);
  for (auto& [name, tensor] : tensors) {
    if (!is_per_element(name, rule)) {
      tensor = tensor.clone();
      continue;
    }
    at::Tensor whole;
    std::vector<at::Tensor> parts;
    if (!to || *to == channel.rank()) {
      whole = empty_in_layout(home, tensor.scalar_type());
      for (int rank = 0; rank < channel.size(); ++rank) {
        parts.push_back(part(flat_view(whole), rank));
      }
    }
    if (to) {
      channel.gather(parts, tensor, *to);
    } else {
      channel.all_gather(parts, tensor);
    }
    tensor = whole;
  }
  return ParamState::from_named(rule, tensors, index);
}

SharedBlock place_shards(const Group& channel, std::span<Shard> shards) {
  std::int64_t bytes = 0;
  for (const Shard& shard : shards) {
    const at::Tensor& param = shard.trainable.param;
    bytes += param.is_cpu() ? padded_bytes(param) : 0;
  }
  SharedBlock block = channel.allocate(bytes);
  const int ranks = channel.size();
  std::int64_t offset = 0;
  std::int64_t dealt = 0;
  for (Shard& shard : shards) {
    const at::Tensor& param = shard.trainable.param;
    const std::int64_t lines = padded_bytes(param) / kLineBytes;
    const std::int64_t next_in_turn =
        std::exchange(dealt, dealt + lines) % ranks;
    shard.bounds = {0};
    for (int rank = 0; rank < ranks; ++rank) {
      const bool extra = (rank + ranks - next_in_turn) % ranks < lines % ranks;
      const std::int64_t share =
          (lines / ranks + (extra ? 1 : 0)) * kLineBytes / param.element_size();
      shard.bounds.push_back(
          std::min(shard.bounds.back() + share, param.numel()));
    }
    shard.home = param.is_cpu() ? block.tensor(offset, param.sizes(),
                                               shard.trainable.strides,
                                               param.scalar_type())
                                : home_on_gpu(shard.trainable);
    shard.flat = flat_view(shard.home);
    shard.own = shard.part(shard.flat, channel.rank());
    shard.bring_home();
    offset += param.is_cpu() ? padded_bytes(param) : 0;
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
      refuse("'", sorted[i - 1]->name, "' and '", sorted[i]->name,
             "' share memory, so they cannot be sharded; tie weights by using "
             "one tensor for both");
    }
  }
}

void gather_weights(const Group& channel, std::span<Shard* const> shards) {
  std::vector<std::int64_t> bytes(channel.size());
  for (std::size_t first = 0, next = 0; next < shards.size();) {
    const Shard& shard = *shards[next++];
    for (int rank = 0; rank < channel.size(); ++rank) {
      bytes[rank] += shard.elements_of(rank) * shard.home.element_size();
    }
    const std::int64_t most = std::ranges::max(bytes);
    if (most * channel.size() >= kBatchBytes || next == shards.size() ||
        shards[next]->home.device() != shard.home.device()) {
      gather_batch(channel, shards.subspan(first, next - first), most);
      first = next;
      std::ranges::fill(bytes, 0);
    }
  }
}

}  // namespace costep::detail
