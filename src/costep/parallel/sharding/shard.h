#pragma once

#include "costep/optim/core.h"
#include "costep/parallel/ddp/bucket.h"

namespace costep::detail {

/// The memory of a tensor without gaps, in one dimension.
inline at::Tensor flat_view(const at::Tensor& tensor) {
  return tensor.as_strided({tensor.numel()}, {1});
}

/// A parameter that has moved into the arena, and this rank's share of its
/// update: a run of its elements in the order of memory.
struct Shard {
  Trainable trainable;
  std::size_t group = 0;  ///< in the optimizer
  std::size_t index = 0;  ///< among the optimizer's parameters

  std::vector<std::int64_t> bounds;  ///< rank r owns [bounds[r], bounds[r + 1])
  at::Tensor home;                   ///< its place in the arena, or on its GPU
  at::Tensor flat;                   ///< the same memory, in one dimension
  at::Tensor own;                    ///< this rank's part of `flat`
  ParamState state;                  ///< of `own`

  std::int64_t elements_of(int rank) const {
    return bounds[rank + 1] - bounds[rank];
  }

  /// Rank `rank`'s part of `tensor`, whose elements start at `offset`.
  at::Tensor part(const at::Tensor& tensor, int rank,
                  std::int64_t offset = 0) const {
    return tensor.narrow(0, offset + bounds[rank], elements_of(rank));
  }

  /// The elements of `tensor`, which is shaped like the parameter, in the order
  /// of `flat`. It is a view where that is possible.
  at::Tensor flatten(const at::Tensor& tensor) const;

  /// Moves the parameter home if it is elsewhere, as after torch::load.
  void bring_home() const;

  /// Tells a GPU's allocator that the current stream too will use state that an
  /// update on a side stream has created.
  void share_new_state();

  /// This rank's part of the whole parameter's state.
  ParamState part_of(const ParamState& whole, const ErasedRule& rule,
                     int rank) const;

  /// The whole parameter's state, on rank `to` or on all. All ranks call this.
  ParamState gather_state(const ErasedRule& rule, const Group& channel,
                          std::optional<int> to) const;
};

/// Moves the shards' parameters into a new block, and divides each among the
/// ranks in whole cache lines. The lines that are left over go to the ranks in
/// turn, so all get equal shares however small the tensors are. A parameter on
/// a GPU moves only if it has gaps.
SharedBlock place_shards(const Group& channel, std::span<Shard> shards);

/// Refuses parameters that share memory, which moving them would separate.
void check_disjoint(std::span<const Shard> shards);

/// Sends each rank's part of the shards' weights to all the others.
void gather_weights(const Group& channel, std::span<Shard* const> shards);

}  // namespace costep::detail
