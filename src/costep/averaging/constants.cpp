#include "costep/averaging/constants.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/view_as_real.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/hash.h>

#include <limits>
#include <string_view>

#include "costep/averaging/batches.h"

namespace costep::detail {
namespace {

/// Most tensors that differ do so at once, and so are never read whole.
constexpr std::int64_t kGlimpse = 256;

/// Bounds the packed copy of one call.
constexpr std::int64_t kBoundsBatch = 8 << 20;

/// A hash of the first `count` elements.
std::size_t hash_of_values(const at::Tensor& tensor, std::int64_t count) {
  if (tensor.layout() != at::kStrided) {
    const at::Tensor sparse = tensor.to_sparse().coalesce();
    return c10::hash_combine(hash_of_values(sparse.indices(), count),
                             hash_of_values(sparse.values(), count));
  }
  const at::Tensor values =
      tensor.flatten().slice(0, 0, count).cpu().contiguous();
  return std::hash<std::string_view>{}(
      {static_cast<const char*>(values.const_data_ptr()), values.nbytes()});
}

/// Keeps the tensors whose first `count` elements are alike on all ranks.
void keep_alike(const Group& group, NamedTensors& tensors, std::int64_t count) {
  if (tensors.empty()) {
    return;
  }
  // The largest complement is that of the smallest hash.
  std::vector<std::int64_t> bounds;
  for (const auto& [name, tensor] : tensors) {
    const auto hash =
        static_cast<std::int64_t>(hash_of_values(tensor.detach(), count));
    bounds.insert(bounds.end(), {hash, ~hash});
  }
  group.all_reduce(
      at::from_blob(bounds.data(), {std::ssize(bounds)}, at::kLong),
      ReduceOp::kMax);
  auto item = tensors.begin();
  for (std::size_t i = 0; i < bounds.size(); i += 2) {
    item = bounds[i] == ~bounds[i + 1] ? std::next(item) : tensors.erase(item);
  }
}

}  // namespace

void drop_constants(const Group& group, NamedTensors& tensors) {
  NamedTensors constants = tensors;
  keep_alike(group, constants, kGlimpse);
  keep_alike(group, constants, std::numeric_limits<std::int64_t>::max());
  for (const auto& [name, tensor] : constants) {
    tensors.erase(name);
  }
}

ValueRanges::ValueRanges(const Group& group, at::TensorList tensors) {
  for (const at::Tensor& tensor : tensors) {
    // As in a collective, the write will be hidden from autograd.
    const at::Tensor data = tensor.variable_data();
    values_.push_back(data.is_complex() ? at::view_as_real(data) : data);
    bounds_.push_back(at::stack({values_.back(), values_.back().neg()}));
  }
  for (const auto& batch : batches_of(bounds_, kBoundsBatch)) {
    std::vector<at::Tensor> packed;
    packed.reserve(batch.size());
    for (const std::size_t i : batch) {
      packed.push_back(bounds_[i]);
    }
    group.all_reduce_coalesced(packed, ReduceOp::kMax);
  }
}

void ValueRanges::enforce() const {
  const c10::InferenceMode writes_any_tensor;
  for (std::size_t i = 0; i < values_.size(); ++i) {
    values_[i].clamp_(bounds_[i][1].neg(), bounds_[i][0]);
  }
}

}  // namespace costep::detail
