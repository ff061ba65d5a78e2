#include "costep/parallel/sharding/exchange.h"

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/empty.h>

namespace costep::detail {
namespace {

/// The room for `elements` in a row. On a GPU each part starts where the
/// kernels can use their widest accesses; nothing reads the gaps.
std::int64_t room_for(std::int64_t elements, const Bucket& bucket) {
  const std::int64_t grain = bucket.data.is_cpu() ? 1 : 8;
  return (elements + grain - 1) / grain * grain;
}

}  // namespace

Exchange::Exchange(std::shared_ptr<Bucket> bucket, std::vector<Shard*> shards,
                   const Group& channel, Compression compression, bool in_place)
    : bucket_(std::move(bucket)),
      shards_(std::move(shards)),
      compression_(compression) {
  const int rank = channel.rank();
  if (in_place) {
    for (std::size_t m = 0; m < shards_.size(); ++m) {
      grads_.push_back(
          shards_[m]->part(bucket_->data, rank, bucket_->members[m].offset));
    }
    copies_ = bucket_->block.copies();
    flags_ = bucket_->flags;
    return;
  }
  // Every rank receives as much as the one with the most, a few lines more.
  std::int64_t most = 0;
  for (int peer = 0; peer < channel.size(); ++peer) {
    std::int64_t elements = 0;
    for (const Shard* shard : shards_) {
      elements += room_for(shard->elements_of(peer), *bucket_);
    }
    most = std::max(most, elements);
  }
  std::int64_t offset = room_for(std::ssize(shards_), *bucket_);
  received_ = at::empty({offset + most}, bucket_->data.options());
  flags_ = received_.narrow(0, 0, std::ssize(shards_));
  for (const Shard* shard : shards_) {
    grads_.push_back(received_.narrow(0, offset, shard->elements_of(rank)));
    offset += room_for(shard->elements_of(rank), *bucket_);
  }
}

void Exchange::scatter_gradients(const Group& channel) const {
  if (!received_.defined()) {
    return;
  }
  const at::ScalarType dtype =
      wire_dtype(received_.scalar_type(), compression_);
  const at::Tensor sent = at::empty({channel.size(), received_.numel()},
                                    received_.options().dtype(dtype));
  std::vector<at::Tensor> places;
  std::vector<at::Tensor> parts;
  for (int rank = 0; rank < channel.size(); ++rank) {
    const at::Tensor row = sent[rank];
    std::int64_t offset = 0;
    const auto append = [&](const at::Tensor& part) {
      if (part.numel() > 0) {
        places.push_back(row.narrow(0, offset, part.numel()));
        parts.push_back(part);
      }
      offset += room_for(part.numel(), *bucket_);
    };
    append(bucket_->flags);
    for (std::size_t m = 0; m < shards_.size(); ++m) {
      append(shards_[m]->part(bucket_->data, rank, bucket_->members[m].offset));
    }
    row.slice(0, offset).zero_();
  }
  at::_foreach_copy_(places, parts);  // on a GPU, in a few kernels
  const at::Tensor wire = dtype == received_.scalar_type()
                              ? received_
                              : at::empty(received_.sizes(), sent.options());
  channel.reduce_scatter_single(wire, sent.view(-1), ReduceOp::kAvg);
  if (!wire.is_same(received_)) {
    received_.copy_(wire);
  }
}

}  // namespace costep::detail
