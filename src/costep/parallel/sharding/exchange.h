#pragma once

#include "costep/parallel/ddp/reductions.h"
#include "costep/parallel/sharding/shard.h"

namespace costep::detail {

/// Brings one bucket's gradients to the shards that they update.
///
/// Between ranks that share memory nothing moves: the update sums all their
/// copies where they lie. Other ranks reduce-scatter, and so do those that
/// compress or use a GPU.
class Exchange {
 public:
  /// `shards` are those of the bucket's members.
  Exchange(std::shared_ptr<Bucket> bucket, std::vector<Shard*> shards,
           const Group& channel, Compression compression, bool in_place);

  Bucket& bucket() const { return *bucket_; }
  std::span<Shard* const> shards() const { return shards_; }

  /// Unless in place, fetches the average of this rank's shards.
  void scatter_gradients(const Group& channel) const;

  /// This rank's part of the gradient of member `m`, or an undefined tensor if
  /// no rank had one. In place, every rank must have arrived.
  at::Tensor gradient(std::size_t m) const {
    return bucket_->any_rank_has(m, flags_, copies_) ? grads_[m] : at::Tensor();
  }

  /// Whether a gradient is the sum over the ranks, and not their average.
  bool sums() const { return !received_.defined(); }

  /// The copies whose sum a gradient is.
  kernels::Copies copies() const { return copies_; }

 private:
  std::shared_ptr<Bucket> bucket_;
  std::vector<Shard*> shards_;
  Compression compression_;
  kernels::Copies copies_ = kernels::kOneCopy;
  at::Tensor received_;            // unless in place: flags_, then grads_
  std::vector<at::Tensor> grads_;  // of each shard
  at::Tensor flags_;
};

}  // namespace costep::detail
