#include "costep/parallel/sharding/reduce_scatter.h"

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/empty.h>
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
      compression_(compression) {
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
  }
}

void ReduceScatter::run(const Group& channel, double weight) const {
  if (channel.shares_memory() && received_.is_cpu() && !compression_) {
    // Calls are cheap here, and read the peers' buckets where they lie.
    channel.all_reduce(flags_.copy_(bucket_->flags));
    for (std::size_t m = 0; m < shards_.size(); ++m) {
      channel.reduce_scatter(runs_[m],
                             shards_[m]->runs_of(bucket_->members[m].view),
                             ReduceOp::kAvg);
    }
  } else {
    run_packed(channel);
  }
  if (weight != 1) {
    received_.mul_(weight);
  }
}

void ReduceScatter::run_packed(const Group& channel) const {
  const at::ScalarType dtype =
      wire_dtype(received_.scalar_type(), compression_);
  const at::Tensor sent =
      at::empty({std::reduce(lengths_.begin(), lengths_.end())},
                received_.options().dtype(dtype));
  const std::vector<at::Tensor> rows = sent.split_with_sizes(lengths_);
  std::vector<at::Tensor> places;
  std::vector<at::Tensor> runs;
  for (int rank = 0; rank < channel.size(); ++rank) {
    const at::Tensor& row = rows[rank];
    std::int64_t offset = 0;
    const auto append = [&](const at::Tensor& run) {
      if (run.numel() > 0) {
        places.push_back(row.narrow(0, offset, run.numel()));
        runs.push_back(run);
      }
      offset += room_for(run.numel(), *bucket_);
    };
    append(bucket_->flags);
    for (std::size_t m = 0; m < shards_.size(); ++m) {
      append(shards_[m]->run_of(bucket_->members[m].view, rank));
    }
    row.slice(0, offset).zero_();
  }
  at::_foreach_copy_(places, runs);  // on a GPU, in a few kernels
  const at::Tensor wire = received_.to(dtype);
  if (std::ranges::count(lengths_, lengths_[0]) == channel.size()) {
    channel.reduce_scatter_single(wire, sent, ReduceOp::kAvg);
  } else {
    channel.reduce_scatter(wire, rows, ReduceOp::kAvg);
  }
  received_.copy_(wire);
}

}  // namespace costep::detail
