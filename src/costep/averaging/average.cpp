// A plain averaging, in four steps:
//
// 1. The ranks compare a digest of their tensors and of the *occasion*, a text
//    such as "the averaging of step 7". If the parameters differ, all refuse.
// 2. Of the *extras*, such as buffers, they drop those that some rank lacks or
//    that all have alike.
// 3. They average the rest, small tensors in batches.
// 4. They clamp the extras, except moments, to the range of the ranks' values.

#include "costep/averaging/average.h"

#include <ATen/MemoryOverlap.h>
#include <c10/util/hash.h>

#include <algorithm>
#include <map>
#include <unordered_set>

#include "costep/averaging/batches.h"
#include "costep/averaging/constants.h"
#include "costep/averaging/exact_mean.h"
#include "costep/parallel/agreement.h"

namespace costep {
namespace detail {
namespace {

// Smaller tensors share a call. On one host the packed copy should stay in the
// cache; across a network it should be worth a round trip.
constexpr std::int64_t kSharedMemoryBatch = 256 << 10;
constexpr std::int64_t kNetworkBatch = 8 << 20;

constexpr const char* kUnlikeTensors = "the ranks cannot average together";

std::size_t digest_of(const std::string& occasion, at::TensorList tensors) {
  std::size_t digest = std::hash<std::string>{}(occasion);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].defined()) {
      digest = c10::get_hash(digest, i, tensors[i].scalar_type(),
                             tensors[i].sizes());
    }
  }
  return digest;
}

std::string describe_tensor(const at::Tensor& tensor) {
  return c10::str(tensor.scalar_type(), " ", tensor.sizes());
}

/// Drops the tensors whose name some rank lacks.
void keep_common_names(const Group& group, NamedTensors& tensors) {
  const auto key_of = [](const NamedTensors::value_type& item) {
    return static_cast<std::int64_t>(std::hash<std::string>{}(item.first));
  };
  std::vector<std::int64_t> own(tensors.size());
  std::ranges::transform(tensors, own.begin(), key_of);
  const auto common = common_keys(group, std::move(own));
  std::erase_if(tensors, [&](const auto& item) {
    return !common.contains(key_of(item));
  });
}

/// The extras to average, once the ranks are known to agree on everything. That
/// takes one small exchange unless they differ.
NamedTensors agree_on_tensors(const Group& group, const std::string& occasion,
                              at::TensorList tensors, NamedTensors extras) {
  std::erase_if(extras, [](const auto& item) {
    const at::Tensor& tensor = item.second;
    return !tensor.defined() ||
           !(tensor.is_floating_point() || tensor.is_complex());
  });
  std::size_t digest = digest_of(occasion, tensors);
  for (const auto& [name, tensor] : extras) {
    digest = c10::hash_combine(digest, digest_of(name, tensor));
  }
  if (all_equal(group, digest)) {
    return extras;
  }
  keep_common_names(group, extras);
  std::vector<std::string> lines{occasion};
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].defined()) {
      lines.push_back(c10::str("trainable parameter ", i, " as ",
                               describe_tensor(tensors[i])));
    }
  }
  for (const auto& [name, tensor] : extras) {
    lines.push_back(c10::str(name, " as ", describe_tensor(tensor)));
  }
  require_agreement(group, kUnlikeTensors, lines);
  return extras;
}

}  // namespace

std::vector<at::Tensor> trainable(at::TensorList params) {
  std::vector<at::Tensor> chosen(params.size());
  std::unordered_set<const c10::TensorImpl*> seen(params.size());
  for (std::size_t i = 0; i < params.size(); ++i) {
    if (!params[i].defined()) {
      refuse("parameter ", i, " is undefined");
    }
    if (params[i].requires_grad() &&
        seen.insert(params[i].unsafeGetTensorImpl()).second) {
      chosen[i] = params[i];
    }
  }
  if (seen.empty()) {
    refuse("there is nothing to average: none of the ", params.size(),
           " parameters requires a gradient");
  }
  return chosen;
}

std::vector<std::vector<std::size_t>> batches_of(at::TensorList tensors,
                                                 std::int64_t bytes) {
  struct Open {
    std::size_t batch = 0;
    std::int64_t room = -1;
  };
  std::map<std::tuple<at::ScalarType, at::DeviceType, int>, Open> open;
  std::vector<std::vector<std::size_t>> batches;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const at::Tensor& tensor = tensors[i];
    if (!tensor.defined()) {
      continue;
    }
    const std::int64_t size = tensor.numel() * tensor.element_size();
    if (size >= bytes) {
      batches.push_back({i});
      continue;
    }
    Open& last = open[{tensor.scalar_type(), tensor.device().type(),
                       tensor.device().index()}];
    if (size > last.room) {
      last = {batches.size(), bytes};
      batches.emplace_back();
    }
    batches[last.batch].push_back(i);
    last.room -= size;
  }
  return batches;
}

void require_same_tensors(const Group& group, const std::string& occasion,
                          at::TensorList tensors) {
  agree_on_tensors(group, occasion, tensors, {});
}

void average_together(const Group& group, const std::string& occasion,
                      at::TensorList tensors, const ExtraTensors& extras) {
  if (group.size() == 1) {
    return;
  }
  std::vector<at::Tensor> all = tensors.vec();
  NamedTensors others = agree_on_tensors(group, occasion, tensors,
                                         extras.value_or(NamedTensors()));
  drop_constants(group, others);
  std::vector<at::Tensor> bounded;
  for (const auto& [name, tensor] : others) {
    if (tensor.layout() == at::kStrided &&
        at::has_internal_overlap(tensor) == at::MemOverlap::Yes) {
      refuse(name,
             " differs between the ranks, but cannot be averaged since its "
             "elements share memory; clone it, or leave it out");
    }
    all.push_back(tensor);
    // Moments hold no constants, and are too large to send three times.
    if (tensor.layout() == at::kStrided &&
        name.find(kOfParameter) == std::string::npos) {
      bounded.push_back(tensor);
    }
  }
  const ValueRanges ranges(group, bounded);
  const bool shared = group.shares_memory() &&
                      std::ranges::all_of(all, [](const at::Tensor& tensor) {
                        return !tensor.defined() || tensor.is_cpu();
                      });
  for (const std::vector<std::size_t>& batch :
       batches_of(all, shared ? kSharedMemoryBatch : kNetworkBatch)) {
    std::vector<at::Tensor> packed;
    packed.reserve(batch.size());
    for (const std::size_t i : batch) {
      packed.push_back(std::move(all[i]));
    }
    average_in_place(group, packed);
  }
  ranges.enforce();
}

}  // namespace detail

void average_parameters(at::TensorList params, const Group& group,
                        const ExtraTensors& extras) {
  detail::average_together(group, "an averaging outside the schedule",
                           detail::trainable(params), extras);
}

}  // namespace costep
