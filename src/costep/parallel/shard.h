#pragma once

#include "costep/optim/param_state.h"
#include "costep/parallel/bucket.h"

namespace costep::detail {

/// A parameter that has moved into the arena, and this rank's share of its
/// update: a run of its elements in the order of memory.
struct Shard {
  Trainable trainable;
  std::size_t group = 0;  ///< in the optimizer
  std::size_t index = 0;  ///< among the optimizer's parameters

  std::vector<std::int64_t> bounds;  ///< rank r owns [bounds[r], bounds[r + 1])
  at::Tensor home;                   ///< the parameter's place in the arena
  at::Tensor flat;                   ///< the same memory, in one dimension
  at::Tensor own;                    ///< this rank's part of `flat`
  ParamState state;                  ///< of `own`

  /// Rank `rank`'s part of `tensor`, whose elements start at `offset`.
  at::Tensor part(const at::Tensor& tensor, int rank,
                  std::int64_t offset = 0) const {
    return tensor.slice(0, offset + bounds[rank], offset + bounds[rank + 1]);
  }

  /// Moves the parameter home if it is elsewhere, as after torch::load.
  void bring_home() const;

  /// Keeps this rank's part of the whole parameter's state.
  void keep_part_of(const ParamState& whole, const ErasedRule& rule, int rank);

  /// The whole parameter's state. Every rank calls this.
  ParamState gather_state(const ErasedRule& rule, const Group& channel) const;
};

/// Moves the shards' parameters into a new block, and divides each among the
/// ranks in whole cache lines. The lines that are left over go to the ranks in
/// turn, so all get equal shares however small the tensors are.
SharedBlock place_shards(const Group& channel, std::span<Shard> shards);

/// Refuses parameters that share memory, which moving them would separate.
void check_disjoint(std::span<const Shard> shards);

}  // namespace costep::detail
