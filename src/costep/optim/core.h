#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <span>

#include "costep/optim/backward_watch.h"
#include "costep/optim/placement.h"
#include "costep/optim/step.h"

namespace costep::detail {

/// Calls `visit(group, index, param)` for each parameter.
void for_each_param(std::span<const ParamGroup> groups, const auto& visit) {
  std::size_t index = 0;
  for (const ParamGroup& group : groups) {
    for (const at::Tensor& param : group.params) {
      visit(group, index++, param);
    }
  }
}

/// The group of parameter number `index`.
const ParamGroup& group_of(std::span<const ParamGroup> groups,
                           std::size_t index);

/// The parameters, group after group.
std::vector<at::Tensor> params_of(std::span<const ParamGroup> groups);

/// What an Optimizer shares with its placement and its Python binding.
struct OptimizerCore {
  std::recursive_mutex mutex;
  Kernels kernels;
  std::vector<ParamGroup> groups;
  std::vector<ParamState> states;  ///< one per parameter, group after group
  std::shared_ptr<Placement> placement;
  StepNotifier notifier;

  /// The first dense gradient of the last step(), as that left it.
  struct UsedGradient {
    std::size_t index;
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    std::int64_t version;
  };
  std::optional<UsedGradient> used_gradient;

  /// Whether `.grad` is known to have changed since the last update.
  bool has_new_gradients() const;

  void for_each_param(const auto& visit) const {
    detail::for_each_param(groups, visit);
  }

  bool is(Placement::Kind kind) const {
    return placement && placement->kind() == kind;
  }
  bool seals_gradients() const {
    return is(Placement::Kind::kScattered) || is(Placement::Kind::kUnattended);
  }
  Placement::View view() const {
    return placement ? placement->view() : Placement::View::kWhole;
  }

  /// A step on `.grad`, wherever that is placed. It takes the lock.
  StepResult step(const StepOptions& options);

  /// A local step on the gradients in `.grad`, ready to run.
  Step plan() { return plan(groups); }

  /// The same with the options of other groups, of the same parameters.
  Step plan(std::span<const ParamGroup> with);

  /// The same on the given gradients, one per parameter.
  Step plan(std::span<const at::Tensor> grads);

  /// Refuses a number of gradients that is not that of the parameters.
  void check_count(std::size_t gradients) const;

  /// Replaces the groups, unless they or the placement forbid it. The states
  /// keep their positions.
  void set_groups(std::vector<ParamGroup> next);

  /// Makes `states` the whole state, or refuses if that needs other ranks.
  void require_whole_state();

  /// Installs `next`, or refuses because there is a placement already.
  void place(std::shared_ptr<Placement> next);
  void leave_placement() {
    placement = std::shared_ptr(placement)->leave(*this);
  }
};

/// Refuses groups that cannot be those of one optimizer.
void check_groups(std::span<const ParamGroup> groups);

/// Refuses parameters whose shapes their rules cannot take.
void check_shapes(std::span<const ParamGroup> groups);

/// Refuses groups that only a plain step() can update.
void refuse_differentiable(std::span<const ParamGroup> groups);

}  // namespace costep::detail
