#include "costep/optim/optimizer.h"

#include <c10/core/GradMode.h>

#include "costep/error.h"
#include "costep/optim/core.h"
#include "costep/optim/gradients.h"

namespace costep {
namespace {

ParamGroup& group_at(detail::OptimizerCore& core, std::size_t group) {
  if (group >= core.groups.size()) {
    detail::refuse("there is no parameter group ", group,
                   "; the optimizer has ", core.groups.size());
  }
  return core.groups[group];
}

}  // namespace

Optimizer::Optimizer(std::vector<at::Tensor> params, AnyRule rule,
                     const OptimizerOptions& options)
    : Optimizer(
          std::vector{options.group(std::move(params), std::move(rule))}) {}

Optimizer::Optimizer(std::vector<ParamGroup> groups)
    : core_(std::make_shared<detail::OptimizerCore>()) {
  detail::check_shapes(groups);
  core_->set_groups(std::move(groups));
}

const std::shared_ptr<detail::OptimizerCore>& Optimizer::core() const {
  if (!core_) {
    detail::refuse(
        "this Optimizer has been moved from; use the one that it was moved to");
  }
  return core_;
}

Optimizer Optimizer::alias() const {
  core();
  return *this;
}

StepResult Optimizer::step(const StepOptions& options) {
  return core()->step(options);
}

at::Tensor Optimizer::step(const std::function<at::Tensor()>& closure) {
  at::Tensor loss;
  {
    const c10::AutoGradMode enable_grad(true);
    loss = closure();
  }
  step();
  return loss;
}

StepResult Optimizer::apply_gradients(at::TensorList grads,
                                      const StepOptions& options) {
  const std::scoped_lock lock(core()->mutex);
  return core_->plan({grads.data(), grads.size()}).run(options);
}

double Optimizer::squared_grad_norm(at::TensorList grads) const {
  const std::scoped_lock lock(core()->mutex);
  core_->check_count(grads.size());
  std::vector<detail::Gradient> gradients;
  core_->for_each_param(
      [&](const ParamGroup& group, std::size_t index, const at::Tensor& param) {
        if (grads[index].defined()) {
          detail::check_given_dtype(index, param, grads[index]);
          detail::check_gradient(group.rule.erased().name, index, param,
                                 grads[index]);
          gradients.push_back({&group, grads[index], index});
        }
      });
  return squared_norms(core_->kernels, gradients, 1, {.clipped = true}).clipped;
}

void Optimizer::zero_grad(bool set_to_none) {
  const std::scoped_lock lock(core()->mutex);
  if (core_->placement) {
    core_->placement->forget_gradients(*core_);
  }
  core_->for_each_param(
      [&](const ParamGroup&, std::size_t, const at::Tensor& param) {
        detail::clear_gradient(param, set_to_none);
      });
}

void Optimizer::add_param_group(ParamGroup group) {
  const std::scoped_lock lock(core()->mutex);
  std::vector<ParamGroup> groups = core_->groups;
  groups.push_back(std::move(group));
  detail::check_shapes(groups);
  core_->set_groups(std::move(groups));
}

// NOLINTNEXTLINE(readability-const-return-type)
const std::vector<ParamGroup> Optimizer::param_groups() const {
  const std::scoped_lock lock(core()->mutex);
  return core_->groups;
}

std::vector<at::Tensor> Optimizer::parameters() const {
  const std::scoped_lock lock(core()->mutex);
  return detail::params_of(core_->groups);
}

void Optimizer::set_options(std::size_t group, const OptionMap& changes) {
  const std::scoped_lock lock(core()->mutex);
  group_at(*core_, group).set_options(changes);
}

double Optimizer::lr(std::size_t group) const {
  const std::scoped_lock lock(core()->mutex);
  return group_at(*core_, group).rule.lr();
}

void Optimizer::set_lr(double lr) {
  const std::scoped_lock lock(core()->mutex);
  std::vector<AnyRule> rules;
  for (const ParamGroup& group : core_->groups) {
    rules.push_back(group.rule.with({{"lr", lr}}));
  }
  for (std::size_t i = 0; i < rules.size(); ++i) {
    core_->groups[i].rule = rules[i];
  }
}

OptimizerState Optimizer::state_dict() const {
  const std::scoped_lock lock(core()->mutex);
  core_->require_whole_state();
  OptimizerState saved;
  auto state = core_->states.begin();
  for (const ParamGroup& group : core_->groups) {
    std::vector<NamedTensors> params(group.params.size());
    for (NamedTensors& tensors : params) {
      tensors = (state++)->named(group.rule.erased());
      for (auto& [name, tensor] : tensors) {
        tensor = tensor.clone();
      }
    }
    saved.param_groups.push_back(
        {std::string(group.rule.name()), group.options(), std::move(params)});
  }
  return saved;
}

void Optimizer::load_state_dict(const OptimizerState& saved) {
  const std::scoped_lock lock(core()->mutex);
  std::vector<ParamGroup> groups = core_->groups;
  if (saved.param_groups.size() != groups.size()) {
    detail::refuse("the saved state has ", saved.param_groups.size(),
                   " parameter groups, but the optimizer has ", groups.size());
  }
  std::vector<detail::ParamState> states;
  for (std::size_t g = 0; g < groups.size(); ++g) {
    ParamGroup& group = groups[g];
    const OptimizerState::GroupState& from = saved.param_groups[g];
    if (from.rule != group.rule.name() ||
        from.params.size() != group.params.size()) {
      detail::refuse("saved group ", g, " is ", from.rule, " over ",
                     from.params.size(), " parameters, but the optimizer's is ",
                     group.rule.name(), " over ", group.params.size());
    }
    OptionMap options = from.options;
    options.erase("state_dtype");
    group.set_options(options);
    for (std::size_t i = 0; i < group.params.size(); ++i) {
      states.push_back(detail::ParamState::restored(
          group, group.params[i], from.params[i], states.size()));
    }
  }
  core_->groups = std::move(groups);
  core_->states = std::move(states);
  if (core_->placement) {
    core_->placement->adopt_state(*core_, /*whole=*/true);
  }
}

void Optimizer::consolidate_state_dict(std::optional<int> to) {
  const std::scoped_lock lock(core()->mutex);
  if (core_->placement) {
    core_->placement->consolidate(*core_, to);
  }
}

}  // namespace costep
