#include "costep/parallel/bucket.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/ones.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <string_view>

#include "costep/kernels/span.h"

namespace costep::detail {
namespace {

std::int64_t item_bytes(const Bucket& bucket) {
  return bucket.members.front().trainable.param.element_size();
}

/// The elements that the gradients take, without the flags.
std::int64_t gradient_elements(const Bucket& bucket) {
  const Bucket::Member& last = bucket.members.back();
  return last.offset + padded_bytes(last.trainable.param) / item_bytes(bucket);
}

/// A hash of the first cache line of `view` that is not all zeros. It shows a
/// rescaling through `.data()`, as by clip_grad_norm_, which bumps no version.
std::size_t sample_of(const at::Tensor& view) {
  constexpr std::array<char, kLineBytes> kZeros{};
  const auto* line = static_cast<const char*>(view.const_data_ptr());
  for (const char* end = line + padded_bytes(view); line != end;
       line += kLineBytes) {
    if (std::memcmp(line, kZeros.data(), kLineBytes) != 0) {
      return std::hash<std::string_view>{}({line, kLineBytes});
    }
  }
  return 0;
}

std::vector<Bucket> sort_into_buckets(std::span<const Trainable> trainables,
                                      std::int64_t cap_bytes) {
  std::vector<Bucket> buckets;
  std::map<std::pair<std::size_t, at::ScalarType>, std::size_t> open;
  for (std::size_t index = trainables.size(); index-- > 0;) {
    const Trainable& trainable = trainables[index];
    const auto [entry, fresh] = open.try_emplace(
        {trainable.owner, trainable.param.scalar_type()}, buckets.size());
    Bucket& bucket = fresh ? buckets.emplace_back() : buckets[entry->second];
    bucket.members.push_back({.index = index,
                              .trainable = trainable,
                              .offset = fresh ? 0 : gradient_elements(bucket)});
    if (gradient_elements(bucket) * item_bytes(bucket) >= cap_bytes) {
      open.erase(entry);
    }
  }
  // A bucket is ready when its last member is.
  std::ranges::sort(buckets, std::greater{}, [](const Bucket& bucket) {
    return bucket.members.back().index;
  });
  return buckets;
}

}  // namespace

std::vector<std::int64_t> dense_strides(const at::Tensor& param) {
  return param.is_non_overlapping_and_dense()
             ? param.strides().vec()
             : at::infer_dense_strides(param.sizes(), param.strides());
}

void Bucket::collect(std::size_t m) {
  const c10::NoGradGuard no_grad;
  Member& member = members[m];
  at::Tensor& grad = member.trainable.param.mutable_grad();
  member.present = grad.defined();
  if (!member.present) {
    member.view.zero_();
  } else if (!grad.is_same(member.view)) {
    if (grad.layout() != at::kStrided) {
      refuse("the gradient of '", member.trainable.name,
             "' is sparse, which DistributedDataParallel does not support");
    }
    if (grad.sizes() != member.view.sizes() ||
        grad.dtype() != member.view.dtype() || !grad.is_cpu()) {
      refuse("the gradient of '", member.trainable.name, "' is ",
             grad.toString(), grad.sizes(), ", but the parameter was ",
             member.view.toString(), member.view.sizes(),
             " when it was wrapped; convert the model first");
    }
    grad = member.view.copy_(grad);
  }
  member.version = member.view._version();
  member.sample = member.present ? sample_of(member.view) : 0;
  auto* flag =
      static_cast<std::byte*>(flags.mutable_data_ptr()) + m * one.nbytes();
  if (member.present) {
    std::memcpy(flag, one.const_data_ptr(), one.nbytes());
  } else {
    std::memset(flag, 0, one.nbytes());
  }
}

bool Bucket::is_untouched(std::size_t m) const {
  const Member& member = members[m];
  const at::Tensor& grad = member.trainable.param.grad();
  return member.present
             ? grad.is_same(member.view) && grad._version() == member.version &&
                   sample_of(grad) == member.sample
             : !grad.defined();
}

bool is_set(const at::Tensor& flags, std::size_t m,
            std::span<const std::ptrdiff_t> copies) {
  const auto* flag = static_cast<const unsigned char*>(flags.const_data_ptr()) +
                     m * flags.itemsize();
  return std::ranges::any_of(copies, [&](std::ptrdiff_t copy) {
    const unsigned char* bytes = kernels::displace(flag, copy);
    return std::any_of(bytes, bytes + flags.itemsize(), std::identity{});
  });
}

std::vector<Bucket> make_buckets(const Group& group,
                                 std::span<const Trainable> trainables,
                                 std::int64_t cap_bytes) {
  std::vector<Bucket> buckets = sort_into_buckets(trainables, cap_bytes);
  std::vector<std::int64_t> starts{0};
  for (const Bucket& bucket : buckets) {
    const std::int64_t bytes =
        (gradient_elements(bucket) + std::ssize(bucket.members)) *
        item_bytes(bucket);
    starts.push_back(starts.back() +
                     (bytes + kLineBytes - 1) / kLineBytes * kLineBytes);
  }
  const SharedBlock block = group.allocate(starts.back());
  for (std::size_t b = 0; b < buckets.size(); ++b) {
    Bucket& bucket = buckets[b];
    const at::ScalarType dtype =
        bucket.members.front().trainable.param.scalar_type();
    const std::int64_t elements = gradient_elements(bucket);
    bucket.block = block;
    bucket.data =
        block.tensor(starts[b], {elements + std::ssize(bucket.members)}, dtype);
    bucket.flags = bucket.data.slice(0, elements);
    bucket.one = at::ones({1}, dtype);
    for (Bucket::Member& member : bucket.members) {
      member.view = block.tensor(starts[b] + member.offset * item_bytes(bucket),
                                 member.trainable.param.sizes(),
                                 member.trainable.strides, dtype);
    }
  }
  return buckets;
}

}  // namespace costep::detail
