#pragma once

// A step has four stages, and only the last two change anything.
//
// 1. add() checks a parameter, builds any missing state on the side, and picks
//    its route. Operands that lie alike in memory are a *span*, and the spans
//    for one call of a kernel are a *batch*. Spans that have no kernel are
//    *listed*, for ATen to update together. The rest are *unbatched*.
// 2. run() measures the gradients, if clipping or a loss scale needs that, and
//    reaches a *verdict*: whether to skip, and how to scale the gradients.
// 3. update() writes the parameters and their state, by each route.
// 4. commit() installs the new state, and advances the step counts.

#include <c10/util/FunctionRef.h>

#include <forward_list>

#include "costep/optim/norms.h"
#include "costep/optim/step_options.h"

namespace costep::detail {

/// One optimizer step over any set of parameters or shards; every placement
/// runs its updates through one. add() checks and changes nothing, so a step
/// that is refused or skipped leaves no trace.
class Step {
 public:
  explicit Step(const Kernels& kernels, std::size_t capacity = 0);

  /// Includes parameter number `index`, or the `run` of it that `param` is. All
  /// but `grad` must outlive this step.
  void add(const ParamGroup& group, std::size_t index, const at::Tensor& param,
           const at::Tensor& grad, ParamState& state, const Run* run = nullptr);

  /// Gives the norms of all gradients times a scale, for a step that has only
  /// some of them.
  using Measure = c10::function_ref<SquaredNorms(double, Measured)>;

  /// Updates everything.
  StepResult run(const StepOptions& options, Measure measure_all = {});

 private:
  struct Entry {
    const ParamGroup* group;
    const at::Tensor* param;
    at::Tensor grad;
    ParamState* state;
    ParamState* next;  // `state`, or what replaces it when the step succeeds
    Progress now;
    Scalars scalars;  // as this step leaves them
    const Run* run;
    std::size_t index;

    UpdateOperands operands() const;
  };

  /// The norms of `scale` times the gradients.
  SquaredNorms measure(double scale, Measured measured) const;

  /// Whether kernels update such a tensor, if its operands lie alike.
  bool has_kernel(const Entry& entry);

  void update_listed(const kernels::Verdict& verdict) const;

  /// The GPU whose kernels do the whole step, if there is one.
  std::optional<c10::Device> only_gpu() const;
  StepResult run_on_gpu(c10::Device device, const StepOptions& options);
  void update(const kernels::Verdict& verdict,
              const kernels::Verdict* on_device) const;
  void commit();

  Kernels kernels_;
  std::vector<Entry> entries_;
  std::vector<Batch> batches_;
  // Indices into entries_, of what ATen updates in lists, and one at a time.
  std::vector<std::size_t> listed_;
  std::vector<std::size_t> unbatched_;
  std::forward_list<ParamState> renewed_;
  bool clips_ = false;

  /// The last entry for which has_gpu_kernel() was called, and the answer.
  /// Later entries of the same group, dtype and device reuse it.
  std::optional<std::pair<std::size_t, bool>> asked_;
};

/// Refuses scales and norms that no step could use.
void check_step_options(const StepOptions& options);

}  // namespace costep::detail
