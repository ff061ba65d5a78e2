#pragma once

#include <c10/util/FunctionRef.h>

#include <forward_list>

#include "costep/optim/operands.h"
#include "costep/optim/step_options.h"

namespace costep::detail {

/// Where the other ranks' copies of a gradient and its parameter lie.
struct Peers {
  kernels::Copies grads;
  kernels::Copies params;
};

/// The squared gradient norms of the groups that clip and of those that do not.
struct SquaredNorms {
  double clipped = 0;
  double other = 0;
};

/// One optimizer step over any set of parameters or shards; every placement
/// runs its updates through one. add() checks and changes nothing, so a step
/// that is refused or skipped leaves no trace.
class Step {
 public:
  explicit Step(const Kernels& kernels, std::size_t capacity = 0);

  /// Includes parameter number `index`. All but `grad` must outlive this step.
  /// With `peers` the tensors must be contiguous and on the CPU.
  void add(const ParamGroup& group, std::size_t index, const at::Tensor& param,
           const at::Tensor& grad, ParamState& state,
           const Peers* peers = nullptr);

  /// The norms of `scale` times the gradients; `other` only if `all`.
  SquaredNorms measure(double scale, bool all) const;

  /// Updates everything. If norms are needed, `combine` may add those of the
  /// other ranks' shards to them.
  StepResult run(const StepOptions& options,
                 c10::function_ref<void(SquaredNorms&)> combine = {});

 private:
  struct Entry {
    const ParamGroup* group;
    const at::Tensor* param;
    at::Tensor grad;
    ParamState* state;
    ParamState* next;  // `state`, or what replaces it when the step succeeds
    Progress now;
  };

  /// The spans that one call of a kernel updates.
  struct Batch {
    const ParamGroup* group;
    kernels::Format format;
    std::vector<kernels::Span> spans;
  };

  Batch& batch_for(const ParamGroup& group, kernels::Format format);
  void commit();

  Kernels kernels_;
  std::vector<Entry> entries_;
  std::vector<Batch> batches_;
  std::vector<std::size_t> unbatched_;  // indices into entries_
  std::forward_list<ParamState> renewed_;
  bool clips_ = false;
};

/// Refuses scales and norms that no step could use.
void check_step_options(const StepOptions& options);

}  // namespace costep::detail
