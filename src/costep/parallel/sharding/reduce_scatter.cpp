#include "costep/parallel/sharding/reduce_scatter.h"

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/zeros.h>

namespace costep::detail {
namespace {

/// The room for `elements` in a row. On a GPU each run starts where the kernels
/// can use their widest accesses; nothing reads the gaps.
std::int64_t room_for(std::int64_t elements, const Bucket& bucket) {
  const std::int64_t grain = bucket.data.is_cpu() ? 1 : 8;
  return (elements + grain - 1) / grain * grain;
}

}  // namespace

ReduceScatter::ReduceScatter(std::shared_ptr<Bucket> bucket,
                             std::vector<Shard*> shards, const Group& channel,
                             Compression compression)
    : bucket_(std::move(bucket)),
      shards_(std::move(shards)),
      compression_(compression),
      packs_(!channel.shares_memory() || !bucket_->data.is_cpu() ||
             compression) {
  std::int64_t offset = room_for(bucket_->flags.numel(), *bucket_);
  lengths_.assign(channel.size(), offset);
  for (const Shard* shard : shards_) {
    for (int rank = 0; rank < channel.size(); ++rank) {
      lengths_[rank] += room_for(shard->elements_of(rank), *bucket_);
    }
  }
  // Equal rows are faster to send, unless tensors have single owners.
  if (std::ranges::none_of(shards_, [](const Shard* shard) {
        return shard->whole_rule.has_value();
      })) {
    lengths_.assign(channel.size(), std::ranges::max(lengths_));
  }
  received_ = at::zeros({lengths_[channel.rank()]}, bucket_->data.options());
  flags_ = received_.narrow(0, 0, bucket_->flags.numel());
  for (const Shard* shard : shards_) {
    runs_.push_back(
        received_.narrow(0, offset, shard->elements_of(channel.rank())));
    offset += room_for(runs_.back().numel(), *bucket_);
    const at::Tensor& view = bucket_->members[parts_.size()].view;
    const at::Tensor ordered = shard->laid_out(view);
    if (!ordered.is_same(view)) {
      reordered_.emplace_back(ordered, view);
    }
    parts_.push_back(shard->runs_of(ordered));
  }
}

std::int64_t ReduceScatter::packed_bytes() const {
  const at::ScalarType dtype =
      wire_dtype(received_.scalar_type(), compression_);
  return packs_ ? std::reduce(lengths_.begin(), lengths_.end()) *
                      static_cast<std::int64_t>(c10::elementSize(dtype))
                : 0;
}

void ReduceScatter::pack_in(const at::Tensor& bytes) {
  sent_ = bytes.narrow(0, 0, packed_bytes())
              .view(wire_dtype(received_.scalar_type(), compression_));
  rows_ = sent_.split_with_sizes(lengths_);
  for (std::size_t rank = 0; rank < rows_.size(); ++rank) {
    std::int64_t offset = 0;
    const auto append = [&](const at::Tensor& run) {
      if (run.numel() > 0) {
        places_.push_back(rows_[rank].narrow(0, offset, run.numel()));
        sources_.push_back(run);
      }
      offset += room_for(run.numel(), *bucket_);
    };
    append(bucket_->flags);
    for (const std::vector<at::Tensor>& by_rank : parts_) {
      append(by_rank[rank]);
    }
  }
}

void ReduceScatter::run(const Group& channel, double weight) const {
  for (const auto& [ordered, view] : reordered_) {
    ordered.copy_(view);
  }
  if (packs_) {
    run_packed(channel);
  } else {
    // Calls are cheap here, and read the peers' buckets where they lie.
    channel.all_reduce(flags_.copy_(bucket_->flags));
    for (std::size_t m = 0; m < shards_.size(); ++m) {
      channel.reduce_scatter(runs_[m], parts_[m], ReduceOp::kAvg);
    }
  }
  if (weight != 1) {
    received_.mul_(weight);
  }
}

void ReduceScatter::run_packed(const Group& channel) const {
  at::_foreach_copy_(places_, sources_);  // on a GPU, in a few kernels
  const at::Tensor wire = received_.to(sent_.dtype());
  if (std::ranges::count(lengths_, lengths_[0]) == channel.size()) {
    channel.reduce_scatter_single(wire, sent_, ReduceOp::kAvg);
  } else {
    channel.reduce_scatter(wire, rows_, ReduceOp::kAvg);
  }
  received_.copy_(wire);
}

}  // namespace costep::detail
