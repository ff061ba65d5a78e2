#pragma once

#include <functional>
#include <memory>
#include <span>

#include "costep/optim/param_group.h"
#include "costep/optim/rules.h"
#include "costep/optim/step_options.h"

namespace costep {

namespace detail {
struct OptimizerCore;
}

/// The options of a ParamGroup that belong to no rule.
struct OptimizerOptions {
  std::optional<double> max_grad_norm = std::nullopt;
  bool master_weights = false;
  std::optional<at::ScalarType> state_dtype = std::nullopt;
  bool stochastic_rounding = false;
  bool differentiable = false;

  /// A group with these options.
  ParamGroup group(std::vector<at::Tensor> params, AnyRule rule) const {
    return {std::move(params), std::move(rule), max_grad_norm,
            master_weights,    state_dtype,     stochastic_rounding,
            differentiable};
  }
};

/// The options and state of an optimizer, arranged as in torch.optim.
struct OptimizerState {
  /// One parameter group.
  struct GroupState {
    std::string rule;
    OptionMap options;
    std::vector<NamedTensors> params;  ///< empty for one that was never updated
  };

  std::vector<GroupState> param_groups;
};

/// Applies rules to parameters and keeps their state. Any thread may call any
/// method; calls exclude each other. Whatever is refused changes nothing.
///
///     Optimizer optimizer(net->parameters(), AdamW{.lr = 1e-3});
///     loss.backward();
///     optimizer.step();
///     optimizer.zero_grad();
class Optimizer {
 public:
  /// An optimizer of one group. Parameters must be distinct leaves.
  Optimizer(std::vector<at::Tensor> params, AnyRule rule,
            const OptimizerOptions& options = {});

  /// An optimizer of several groups, whose rules may differ.
  explicit Optimizer(std::vector<ParamGroup> groups);

  /// Wrappers and schedulers follow a move. Using what is left behind throws.
  Optimizer(Optimizer&&) noexcept = default;
  Optimizer& operator=(Optimizer&&) noexcept = default;

  /// Updates each parameter that has a `.grad`.
  StepResult step(const StepOptions& options = {});

  /// Calls `closure` with gradients enabled, steps, and returns its loss.
  at::Tensor step(const std::function<at::Tensor()>& closure);

  /// Updates from one gradient per parameter, in the order of parameters(), and
  /// leaves `.grad` alone. An undefined gradient skips its parameter.
  StepResult apply_gradients(at::TensorList grads,
                             const StepOptions& options = {});

  /// The squared norm of those `grads` that `max_grad_norm` applies to. The
  /// root of its sum over several optimizers is their StepOptions::grad_norm.
  double squared_grad_norm(at::TensorList grads) const;

  /// Drops each `.grad`, or fills it with zeros.
  void zero_grad(bool set_to_none = true);

  /// Adds parameters that the optimizer does not have yet.
  void add_param_group(ParamGroup group);

  /// A copy of the groups. It is const because editing it would change nothing;
  /// use set_options().
  // NOLINTNEXTLINE(readability-const-return-type)
  const std::vector<ParamGroup> param_groups() const;

  /// The parameters, group after group.
  std::vector<at::Tensor> parameters() const;

  /// Replaces options of one group: `set_options(0, {{"lr", 0.1}})`.
  void set_options(std::size_t group, const OptionMap& changes);

  /// The learning rate of one group.
  double lr(std::size_t group = 0) const;

  /// Sets the learning rate of every group.
  void set_lr(double lr);

  /// A copy of the options and state. With ZeroRedundancyOptimizer or
  /// `shard_gradients`, the state must be consolidated first.
  OptimizerState state_dict() const;

  /// Copies in a whole state. Its options replace the present ones.
  void load_state_dict(const OptimizerState& saved);

  /// Gathers sharded state on rank `to`, or on every rank, for use until the
  /// next step. All ranks call this. Does nothing to state that is not sharded.
  void consolidate_state_dict(std::optional<int> to = std::nullopt);

  /// For placements.
  const std::shared_ptr<detail::OptimizerCore>& core() const;

  /// For wrappers: a second handle to this optimizer, which keeps it alive.
  Optimizer alias() const;

 private:
  Optimizer(const Optimizer&) = default;

  std::shared_ptr<detail::OptimizerCore> core_;
};

}  // namespace costep
