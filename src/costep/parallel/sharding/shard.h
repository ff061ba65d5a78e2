#pragma once

#include "costep/optim/param_state.h"
#include "costep/parallel/ddp/bucket.h"
#include "costep/parallel/sharding/partition.h"

namespace costep::detail {

/// A parameter whose update is shared out. Each rank owns a *run* of its
/// elements, counted in the order of memory that the parameter had at first, or
/// in row-major order if its update depends on positions.
struct Shard {
  Trainable trainable;
  Bounds bounds;
  std::size_t index = 0;                   ///< among the optimizer's parameters
  std::optional<AnyRule> whole_rule = {};  ///< if one rank has all elements

  at::Tensor weights;  ///< where an update writes, from open() on
  at::Tensor own;      ///< this rank's run of them
  Run own_run;

  /// Views of the parameter, for an update that writes elsewhere.
  at::Tensor home;
  at::Tensor own_at_home;

  /// The parameter's version and address when the ranks last had it alike.
  std::pair<std::int64_t, const void*> alike;

  std::pair<std::int64_t, const void*> now() const {
    const at::Tensor& param = trainable.param;
    return {param.is_inference() ? 0 : param._version(),
            param.const_data_ptr()};
  }

  std::int64_t elements_of(int rank) const {
    return bounds[rank + 1] - bounds[rank];
  }

  Run run(int rank) const {
    return {trainable.sizes, trainable.strides, bounds[rank], bounds[rank + 1]};
  }

  /// Whether it is cut as the options of `group` need.
  bool suits(const ParamGroup& group) const;

  /// Calls `visit(k, tensor, shard)` for each of `state.per_element()` that is
  /// defined, with the shard that says how that tensor is divided.
  void for_each_tensor(
      ParamState& state,
      c10::function_ref<void(int, at::Tensor&, const Shard&)> visit) const;

  /// A tensor with the parameter's shape and that order of memory.
  at::Tensor empty(const at::TensorOptions& options) const;

  /// `tensor` in that order, or a copy, if it is defined. Refuses another
  /// shape.
  at::Tensor laid_out(const at::Tensor& tensor) const;

  /// A rank's run of a tensor that is shaped like the parameter.
  at::Tensor run_of(const at::Tensor& tensor, int rank) const;

  /// Every rank's.
  std::vector<at::Tensor> runs_of(const at::Tensor& tensor) const;

  /// Sets `weights` to the parameter's own memory, wherever that is now, or to
  /// a copy if it is laid out differently. With `elsewhere`, only this rank's
  /// run is copied there, and the parameter keeps its values until close().
  void open(int rank, const at::Tensor& elsewhere = {});

  /// Gives the parameter `weights`, and tells autograd that it has changed.
  void close();

  /// Whether `weights` are a copy that close() drops.
  bool is_temporary() const {
    return !weights.is_alias_of(trainable.param) &&
           weights.nbytes() == weights.storage().nbytes();
  }

  /// Replaces each whole tensor of `state` by a copy of the rank's run. With
  /// `all` it copies the rest too, so that nothing that was lent changes.
  void cut(ParamState& state, int rank, bool all = false) const;
};

}  // namespace costep::detail
