#include "costep/rpc/distributed_optimizer.h"

#include "costep/rpc/optim/owners.h"

namespace costep {
namespace {

using rpc::detail::Owners;

ParamGroup options_of(const RemoteParamGroup& group,
                      const DistributedOptimizerOptions& defaults) {
  // The owners find a rule by its name.
  const std::string_view name = group.rule.name();
  if (std::ranges::count(AnyRule::names(), name) > 0 &&
      *group.rule.erased().type != *AnyRule::named(name).erased().type) {
    detail::refuse(
        "a rule of your own is named '", name,
        "', so the owners would run the built-in one; give it another kName");
  }
  ParamGroup own{
      {},
      group.rule,
      group.max_grad_norm ? group.max_grad_norm : defaults.max_grad_norm,
      group.master_weights || defaults.master_weights,
      group.state_dtype ? group.state_dtype : defaults.state_dtype,
      group.stochastic_rounding || defaults.stochastic_rounding};
  detail::check_options(own);
  return own;
}

Owners::Settings settings_of(const std::vector<ParamGroup>& groups) {
  Owners::Settings settings;
  settings.reserve(groups.size());
  for (const ParamGroup& group : groups) {
    settings.push_back({std::string(group.rule.name()), group.options()});
  }
  return settings;
}

}  // namespace

DistributedOptimizer::DistributedOptimizer(
    std::vector<rpc::RRef<at::Tensor>> params, AnyRule rule,
    const DistributedOptimizerOptions& options)
    : DistributedOptimizer(
          std::vector<RemoteParamGroup>{{std::move(params), std::move(rule)}},
          options) {}

DistributedOptimizer::DistributedOptimizer(
    const std::vector<RemoteParamGroup>& groups,
    const DistributedOptimizerOptions& options)
    : options_(options) {
  References params;
  std::vector<ParamGroup> local;
  for (const RemoteParamGroup& group : groups) {
    params.push_back(group.params);
    local.push_back(options_of(group, options_));
  }
  install(std::move(params), std::move(local), {});
}

// The old optimizers stay until all the new ones exist.
void DistributedOptimizer::install(References params,
                                   std::vector<ParamGroup> groups,
                                   std::vector<NamedTensors> states) {
  owners_ = std::make_shared<Owners>(rpc::detail::Blueprint{
      params, settings_of(groups), std::move(states), options_.hogwild});
  params_ = std::move(params);
  groups_ = std::move(groups);
}

StepResult DistributedOptimizer::step(uint64_t context_id) const {
  StepResult result = owners_->step(context_id, settings_of(groups_));
  if (result.skipped) {
    TORCH_WARN_ONCE(rpc::detail::kNoGradients);
  }
  return result;
}

void DistributedOptimizer::zero_grad(uint64_t context_id) const {
  owners_->zero_grad(context_id);
}

void DistributedOptimizer::add_param_group(const RemoteParamGroup& group) {
  References params = params_;
  params.push_back(group.params);
  std::vector<ParamGroup> groups = groups_;
  groups.push_back(options_of(group, options_));
  std::vector<NamedTensors> states = owners_->state();
  states.resize(states.size() + group.params.size());
  install(std::move(params), std::move(groups), std::move(states));
}

std::size_t DistributedOptimizer::checked(std::size_t group) const {
  if (group >= groups_.size()) {
    detail::refuse("there is no parameter group ", group,
                   "; the optimizer has ", groups_.size());
  }
  return group;
}

void DistributedOptimizer::set_options(std::size_t group,
                                       const OptionMap& changes) {
  groups_[checked(group)].set_options(changes);
}

double DistributedOptimizer::lr(std::size_t group) const {
  return groups_[checked(group)].rule.lr();
}

void DistributedOptimizer::set_lr(double lr) {
  std::vector<ParamGroup> groups = groups_;
  for (ParamGroup& group : groups) {
    group.set_options({{"lr", lr}});
  }
  groups_ = std::move(groups);
}

OptimizerState DistributedOptimizer::state_dict() const {
  const std::vector<NamedTensors> states = owners_->state();
  OptimizerState saved;
  auto next = states.begin();
  for (std::size_t i = 0; i < groups_.size(); ++i) {
    const auto first = std::exchange(next, next + std::ssize(params_[i]));
    saved.param_groups.push_back({std::string(groups_[i].rule.name()),
                                  groups_[i].options(),
                                  {first, next}});
  }
  return saved;
}

void DistributedOptimizer::load_state_dict(const OptimizerState& saved) {
  if (saved.param_groups.size() != groups_.size()) {
    detail::refuse("the saved state has ", saved.param_groups.size(),
                   " parameter groups, but the optimizer has ", groups_.size());
  }
  std::vector<ParamGroup> groups = groups_;
  std::vector<NamedTensors> states;
  for (std::size_t i = 0; i < groups.size(); ++i) {
    const OptimizerState::GroupState& from = saved.param_groups[i];
    if (from.rule != groups[i].rule.name() ||
        from.params.size() != params_[i].size()) {
      detail::refuse("saved group ", i, " is ", from.rule, " over ",
                     from.params.size(), " parameters, but the optimizer's is ",
                     groups[i].rule.name(), " over ", params_[i].size());
    }
    groups[i].set_options(from.options);
    states.insert(states.end(), from.params.begin(), from.params.end());
  }
  install(params_, std::move(groups), std::move(states));
}

}  // namespace costep
