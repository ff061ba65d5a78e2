#pragma once

#include "costep/parallel/ddp/reductions.h"
#include "costep/parallel/sharding/shard.h"

namespace costep::detail {

/// A source of gradients: it gives each rank the average of its own runs of the
/// gradients in one bucket.
///
/// In shared memory, each gradient is reduce-scattered where it lies. Between
/// hosts, on a GPU or with compression, the bucket is first *packed* into a
/// *row* for each rank: the bucket's flags, and then that rank's run of each
/// gradient. One call then sends all rows.
class ReduceScatter {
 public:
  /// `shards` are those of the bucket's members.
  ReduceScatter(std::shared_ptr<Bucket> bucket, std::vector<Shard*> shards,
                const Group& channel, Compression compression);

  std::span<Shard* const> shards() const { return shards_; }

  const at::Tensor& flags() const { return flags_; }

  /// The bytes in which it packs what it sends; 0 if it sends buckets as they
  /// lie.
  std::int64_t packed_bytes() const;

  /// Gives it memory for that, which the other buckets use in their turns.
  void pack_in(const at::Tensor& bytes);

  /// Averages, and multiplies by `weight`.
  void run(const Group& channel, double weight) const;

  /// This rank's run of member `m`; undefined if no rank had that gradient.
  at::Tensor gradient(std::size_t m) const {
    return bucket_->any_rank_has(m, flags_) ? runs_[m] : at::Tensor();
  }

 private:
  void run_packed(const Group& channel) const;

  std::shared_ptr<Bucket> bucket_;
  std::vector<Shard*> shards_;
  Compression compression_;
  std::vector<std::int64_t> lengths_;  // of what each rank receives
  at::Tensor received_;                // flags_, then runs_
  at::Tensor flags_;
  std::vector<at::Tensor> runs_;
  bool packs_;

  // For each member that lies in another order than its shard: a copy in that
  // order, and the member.
  std::vector<std::pair<at::Tensor, at::Tensor>> reordered_;

  // Views, which are made once.
  std::vector<std::vector<at::Tensor>> parts_;  // of each member, by rank
  at::Tensor sent_;
  std::vector<at::Tensor> rows_;     // of sent_, by rank
  std::vector<at::Tensor> places_;   // in those rows
  std::vector<at::Tensor> sources_;  // for those places
};

}  // namespace costep::detail
