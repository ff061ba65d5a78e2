#include "costep/parallel/ddp/layout.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>

#include "costep/parallel/ddp/stamp.h"

namespace costep::detail {
namespace {

/// Above every sparse_dim, so that one rank's dense gradient decides.
constexpr std::int64_t kDense = std::numeric_limits<std::int64_t>::max();

std::int64_t kind_of(const at::Tensor& grad) {
  if (!grad.defined()) {
    return 0;
  }
  return grad.is_sparse() && grad.sparse_dim() > 0 ? grad.sparse_dim() : kDense;
}

/// The trainables' indices by arrival. Unseen gradients tend to come last
/// parameter first.
std::vector<std::size_t> order_of(std::span<const Arrival> arrivals) {
  std::vector<std::size_t> order(arrivals.size());
  std::iota(order.rbegin(), order.rend(), 0);
  std::ranges::stable_sort(order, {}, [&](std::size_t index) {
    return std::pair(arrivals[index].turn == 0, arrivals[index].turn);
  });
  return order;
}

Bucket::Kind kind_for(const Trainable& trainable,
                      const LayoutOptions& options) {
  // Below this, a call of its own costs more than the copies that it spares.
  constexpr std::size_t kLarge = 128 << 10;
  if (trainable.owner != 0) {
    return Bucket::Kind::kCopied;
  }
  if (trainable.sparse_dim > 0) {
    return Bucket::Kind::kSparse;
  }
  return options.in_place && trainable.param.is_cpu() &&
                 trainable.param.nbytes() >= kLarge
             ? Bucket::Kind::kInPlace
             : Bucket::Kind::kCopied;
}

std::int64_t gradient_bytes(const Trainable& trainable) {
  return trainable.sparse_dim > 0
             ? 0
             : trainable.param.numel() *
                   static_cast<std::int64_t>(elementSize(trainable.dtype));
}

std::int64_t gradient_bytes(std::span<const Trainable> trainables) {
  std::int64_t total = 0;
  for (const Trainable& trainable : trainables) {
    total += gradient_bytes(trainable);
  }
  return total;
}

/// Below this a bucket's messages, or its call, cost more than it can gain.
std::int64_t smallest_bucket(const Group& channel,
                             const LayoutOptions& options) {
  return options.streams
             ? std::max(8, channel.size()) * (std::int64_t{32} << 10)
             : 1 << 20;
}

/// A bucket before it has memory.
struct Draft {
  Bucket bucket;
  std::int64_t elements = 0;  ///< that the gradients take
  std::int64_t flags = 0;
  std::size_t full_at = 0;  ///< the place of its last member in the order

  at::ScalarType dtype() const {
    return bucket.members.front().trainable.dtype;
  }
  const at::Tensor& like() const {
    return bucket.members.front().trainable.param;
  }
};

std::vector<Draft> draft_buckets(const Group& channel,
                                 std::span<const Trainable> trainables,
                                 std::span<const Arrival> arrivals,
                                 const LayoutOptions& options) {
  const std::int64_t largest = largest_bucket(channel, trainables, options);
  const std::int64_t smallest =
      options.cap_bytes || !uses_link(channel, trainables)
          ? largest
          : smallest_bucket(channel, options);
  const std::int64_t total = gradient_bytes(trainables);
  std::int64_t placed = 0;
  std::vector<Draft> drafts;
  std::map<std::tuple<std::size_t, at::ScalarType, std::int64_t, bool>,
           std::size_t>
      open;
  for (std::size_t place = 0; const std::size_t index : order_of(arrivals)) {
    const Trainable& trainable = trainables[index];
    const at::Tensor& param = trainable.param;
    const Bucket::Kind kind = kind_for(trainable, options);
    const bool alone = kind != Bucket::Kind::kCopied;
    const auto [entry, fresh] = open.try_emplace(
        {trainable.owner, trainable.dtype, param.get_device(), alone},
        drafts.size());
    Draft& draft = fresh ? drafts.emplace_back() : drafts[entry->second];
    draft.bucket.kind = kind;
    draft.bucket.members.push_back({index, trainable, draft.elements});
    draft.full_at =
        place++ + (kind == Bucket::Kind::kInPlace ? trainables.size() : 0);
    ++draft.flags;
    const auto item = static_cast<std::int64_t>(elementSize(trainable.dtype));
    if (!alone) {
      draft.elements +=
          options.packed ? param.numel() : padded(param.numel() * item) / item;
    }
    // The link idles until the first bucket is full, and only the last one has
    // nothing to overlap with. So buckets grow by half, and shrink to a half.
    placed += gradient_bytes(trainable);
    if (alone || draft.elements * item >=
                     std::clamp(std::min(placed / 3, total - placed), smallest,
                                largest)) {
      open.erase(entry);
    }
  }
  std::ranges::sort(drafts, {}, &Draft::full_at);
  drafts.back().flags += options.stamped ? kStampSlots : 0;
  return drafts;
}

void place(Draft& draft, const SharedBlock& block, std::int64_t start,
           bool lends) {
  Bucket& bucket = draft.bucket;
  const at::ScalarType dtype = draft.dtype();
  bucket.block = block;
  const std::int64_t size = draft.elements + draft.flags;
  bucket.data = draft.like().is_cpu()
                    ? block.tensor(start, {size}, dtype)
                    : at::zeros({size}, draft.like().options().dtype(dtype));
  bucket.flags = bucket.data.slice(0, draft.elements);
  bucket.one = at::ones({1}, dtype);
  if (bucket.kind != Bucket::Kind::kCopied) {
    // It only remembers what the parameter was like.
    bucket.members[0].view = bucket.flags[0].expand(draft.like().sizes());
    return;
  }
  for (Bucket::Member& member : bucket.members) {
    const Trainable& trainable = member.trainable;
    member.view = bucket.data.as_strided(trainable.param.sizes(),
                                         trainable.strides, member.offset);
    if (lends || trainable.owner != 0) {
      member.loan = lend(member.view);
    }
  }
}

}  // namespace

bool uses_link(const Group& channel, std::span<const Trainable> trainables) {
  return channel.size() > 1 &&
         (!channel.shares_memory() ||
          !std::ranges::all_of(trainables, &at::Tensor::is_cpu,
                               &Trainable::param));
}

std::int64_t largest_bucket(const Group& channel,
                            std::span<const Trainable> trainables,
                            const LayoutOptions& options) {
  constexpr std::int64_t kLargest = 25 << 20;
  if (options.cap_bytes || !uses_link(channel, trainables)) {
    return options.cap_bytes.value_or(kLargest);
  }
  // In a stream a bucket costs no round trip, so there can be many.
  return std::max(
      std::min(gradient_bytes(trainables) / (options.streams ? 64 : 16),
               kLargest),
      smallest_bucket(channel, options));
}

void agree_on_arrivals(const Group& channel, int root,
                       std::span<Arrival> arrivals,
                       std::span<Trainable> trainables) {
  std::vector<std::array<std::int64_t, 4>> table;
  table.reserve(arrivals.size());
  for (std::size_t i = 0; i < arrivals.size(); ++i) {
    const at::Tensor& grad = trainables[i].param.grad();
    table.push_back(
        {channel.rank() == root ? arrivals[i].turn : 0, arrivals[i].count,
         kind_of(grad),
         grad.defined() ? static_cast<std::int64_t>(grad.scalar_type()) : 0});
  }
  channel.all_reduce(
      at::from_blob(table.data(), {std::ssize(table), 4}, at::kLong),
      ReduceOp::kMax);
  for (std::size_t i = 0; i < arrivals.size(); ++i) {
    const auto [turn, count, kind, dtype] = table[i];
    arrivals[i] = {turn, count};
    if (kind != 0) {
      trainables[i].sparse_dim = kind == kDense ? 0 : kind;
      trainables[i].dtype = static_cast<at::ScalarType>(dtype);
    }
  }
}

Buckets make_buckets(const Group& channel,
                     std::span<const Trainable> trainables,
                     std::span<const Arrival> arrivals,
                     const LayoutOptions& options) {
  std::vector<Draft> drafts =
      draft_buckets(channel, trainables, arrivals, options);
  std::vector<std::int64_t> starts{0};
  for (const Draft& draft : drafts) {
    const std::int64_t bytes =
        (draft.elements + draft.flags) *
        (draft.like().is_cpu() ? elementSize(draft.dtype()) : 0);
    starts.push_back(starts.back() + padded(bytes));
  }
  const SharedBlock block = channel.allocate(starts.back());
  Buckets buckets;
  for (Draft& draft : drafts) {
    draft.bucket.index = buckets.size();
    draft.bucket.is_last = buckets.size() + 1 == drafts.size();
    place(draft, block, starts[buckets.size()], options.lends);
    buckets.push_back(std::make_shared<Bucket>(std::move(draft.bucket)));
  }
  return buckets;
}

}  // namespace costep::detail
