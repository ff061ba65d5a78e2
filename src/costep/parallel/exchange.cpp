#include "costep/parallel/exchange.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

namespace costep::detail {

Exchange::Exchange(std::shared_ptr<Bucket> bucket, std::vector<Shard*> shards,
                   const SharedBlock& params, const Group& channel)
    : bucket_(std::move(bucket)),
      shards_(std::move(shards)),
      peers_{bucket_->block.copies(), params.copies()} {
  if (channel.shares_memory()) {
    for (std::size_t m = 0; m < shards_.size(); ++m) {
      grads_.push_back(shards_[m]->part(bucket_->data, channel.rank(),
                                        bucket_->members[m].offset));
    }
    flags_ = bucket_->flags;
    return;
  }
  received_ = at::empty({elements_of(channel.rank()) + std::ssize(shards_)},
                        bucket_->data.options());
  std::int64_t offset = 0;
  for (const Shard* shard : shards_) {
    grads_.push_back(received_.narrow(0, offset, shard->own.numel()));
    offset += shard->own.numel();
  }
  flags_ = received_.slice(0, offset);
}

std::int64_t Exchange::elements_of(int rank) const {
  std::int64_t elements = 0;
  for (const Shard* shard : shards_) {
    elements += shard->bounds[rank + 1] - shard->bounds[rank];
  }
  return elements;
}

void Exchange::scatter_gradients(const Group& channel) const {
  if (!received_.defined()) {
    return;
  }
  std::vector<at::Tensor> inputs(channel.size());
  for (int rank = 0; rank < channel.size(); ++rank) {
    std::vector<at::Tensor> parts(shards_.size() + 1, bucket_->flags);
    for (std::size_t m = 0; m < shards_.size(); ++m) {
      parts[m] =
          shards_[m]->part(bucket_->data, rank, bucket_->members[m].offset);
    }
    inputs[rank] = at::cat(parts);
  }
  channel.reduce_scatter(received_, inputs, ReduceOp::kAvg);
}

void Exchange::add_to(Step& step, std::span<const ParamGroup> groups) const {
  for (std::size_t m = 0; m < shards_.size(); ++m) {
    Shard& shard = *shards_[m];
    if (is_set(flags_, m, peers_.grads)) {
      step.add(groups[shard.group], shard.index, shard.own, grads_[m],
               shard.state, &peers_);
    }
  }
}

void Exchange::gather_weights(const Group& channel) const {
  if (!received_.defined()) {
    return;
  }
  std::vector<at::Tensor> own;
  own.reserve(shards_.size());
  for (const Shard* shard : shards_) {
    own.push_back(shard->own);
  }
  std::vector<at::Tensor> outputs(channel.size());
  for (int rank = 0; rank < channel.size(); ++rank) {
    outputs[rank] = rank == channel.rank()
                        ? at::cat(own)
                        : at::empty({elements_of(rank)}, received_.options());
  }
  channel.all_gather(outputs, outputs[channel.rank()]);
  for (int rank = 0; rank < channel.size(); ++rank) {
    std::int64_t offset = 0;
    for (std::size_t m = 0; m < shards_.size() && rank != channel.rank(); ++m) {
      const at::Tensor part = shards_[m]->part(shards_[m]->flat, rank);
      part.copy_(outputs[rank].narrow(0, offset, part.numel()));
      offset += part.numel();
    }
  }
}

}  // namespace costep::detail
