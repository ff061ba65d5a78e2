#pragma once

#include <memory>

#include "costep/optim/step.h"
#include "costep/parallel/shard.h"

namespace costep::detail {

/// Brings one bucket's gradients to the shards that they update, and the new
/// weights back to every rank.
///
/// Ranks that share memory move nothing: the update reads and writes all their
/// copies where they lie. Other ranks reduce-scatter and all-gather.
class Exchange {
 public:
  /// `shards` are those of the bucket's members, and lie in `params`.
  Exchange(std::shared_ptr<Bucket> bucket, std::vector<Shard*> shards,
           const SharedBlock& params, const Group& channel);

  Bucket& bucket() const { return *bucket_; }

  /// Without shared memory, fetches the average of this rank's shards.
  void scatter_gradients(const Group& channel) const;

  /// Adds the shards whose parameters had a gradient on any rank. With shared
  /// memory their gradients are sums, and every rank must have arrived.
  void add_to(Step& step, std::span<const ParamGroup> groups) const;

  /// Without shared memory, fetches the other ranks' weights.
  void gather_weights(const Group& channel) const;

 private:
  std::int64_t elements_of(int rank) const;

  std::shared_ptr<Bucket> bucket_;
  std::vector<Shard*> shards_;
  Peers peers_;
  at::Tensor received_;            // without shared memory: grads_, then flags_
  std::vector<at::Tensor> grads_;  // of each shard
  at::Tensor flags_;
};

}  // namespace costep::detail
