#include "costep/rpc/optim/owned_optimizer.h"

#include <algorithm>

#include "costep/checkpoint/parts/optimizer_part.h"
#include "costep/detail/checkpoint/remote.h"
#include "costep/optim/optimizer.h"
#include "costep/rpc/autograd/backward.h"
#include "costep/rpc/core/core.h"

namespace costep::rpc::detail {
namespace {

/// Runs costep's rules, and needs no GIL.
class NativeOptimizer final : public OwnedOptimizer {
 public:
  NativeOptimizer(Core& core, const Blueprint& blueprint)
      : OwnedOptimizer(core, blueprint, /*always_locks=*/false),
        settings_(blueprint.settings),
        optimizer_(make_groups(core.functions(), blueprint.hogwild)) {
    if (!blueprint.states.empty()) {
      restore(blueprint.states);
    }
  }

 private:
  void restore(const std::vector<NamedTensors>& states) {
    OptimizerState saved = optimizer_.state_dict();
    size_t next = 0;
    for (auto& group : saved.param_groups) {
      for (NamedTensors& state : group.params) {
        state = states.at(next++);
      }
    }
    optimizer_.load_state_dict(saved);
  }

  std::vector<ParamGroup> make_groups(const Registry& functions, bool hogwild) {
    std::vector<ParamGroup> made;
    for (size_t i = 0; i < groups().size(); ++i) {
      made.push_back({groups()[i], functions.find_rule(settings_.at(i).rule)});
      made.back().set_options(settings_[i].options);
      if (hogwild) {
        for (at::Tensor& param : made.back().params) {
          param =
              aliases_.try_emplace(param, param.variable_data()).first->second;
        }
      }
    }
    return made;
  }

  void configure(const Settings& settings) {
    for (size_t i = 0; i < settings.size(); ++i) {
      if (settings[i].options != settings_.at(i).options) {
        optimizer_.set_options(i, settings[i].options);
        settings_[i] = settings[i];
      }
    }
  }

  double measure(const Settings& settings, const Tensors& grads) override {
    configure(settings);
    return optimizer_.squared_grad_norm(grads);
  }

  void apply(const Settings& settings, const Tensors& grads,
             std::optional<double> grad_norm) override {
    configure(settings);
    for (const auto& [param, alias] : aliases_) {
      if (!alias.is_set_to(param)) {
        alias.set_data(param.variable_data());
      }
    }
    optimizer_.apply_gradients(grads, {.grad_norm = grad_norm});
  }

  std::vector<NamedTensors> copy_state() override {
    std::vector<NamedTensors> states;
    for (auto& group : optimizer_.state_dict().param_groups) {
      std::ranges::move(group.params, std::back_inserter(states));
    }
    for (NamedTensors& state : states) {
      for (auto& [name, tensor] : state) {
        tensor = tensor.cpu();  // The caller may have no GPU.
      }
    }
    return states;
  }

  checkpoint::Value::List export_state() override {
    const std::vector<NamedTensors> states = copy_state();
    return {states.begin(), states.end()};
  }

  void import_state(const checkpoint::Value::List& states) override {
    std::vector<NamedTensors> named(states.size());
    std::ranges::transform(states, named.begin(),
                           checkpoint::detail::named_tensors);
    restore(named);
  }

  Settings settings_;
  // Hogwild writes through aliases with their own version counters: autograd
  // fails a forward pass if a version changes just as it saves the tensor.
  std::unordered_map<at::Tensor, at::Tensor, ByIdentity, ByIdentity> aliases_;
  Optimizer optimizer_;
};

}  // namespace

void Codec<OptionValue>::pack(Packer& out, const OptionValue& value) {
  std::visit(
      [&]<class T>(const T& held) {
        if constexpr (std::same_as<T, std::array<double, 2>>) {
          detail::pack(out, OptionTuple{held[0], held[1]});
        } else {
          detail::pack(out, held);
        }
      },
      value);
}

OptionValue Codec<OptionValue>::unpack(Unpacker& in) {
  switch (in.peek()) {
    case wire::Tag::kList:
      return detail::unpack<OptionTuple>(in);
    case wire::Tag::kBool:
      return in.boolean();
    case wire::Tag::kString:
      return detail::unpack<std::string>(in);
    default:
      return in.real();
  }
}

OwnedOptimizer::OwnedOptimizer(Core& core, const Blueprint& blueprint,
                               bool always_locks)
    : core_(core),
      hogwild_(blueprint.hogwild),
      locks_(always_locks || !hogwild_) {
  for (const auto& references : blueprint.params) {
    Tensors& group = groups_.emplace_back();
    for (const RRef<at::Tensor>& reference : references) {
      if (Value& held = reference.reference()->local_value();
          held.get(typeid(at::Tensor)) == nullptr) {
        refuse("parameter ", params_.size(), " refers to a ", held.type_name(),
               ", not a tensor; for a module, pass a reference to each of its "
               "parameters");
      }
      const at::Tensor& param = reference.local_value();
      costep::detail::check_param(param, params_.size());
      group.push_back(param);
      params_.push_back(param);
      weights_.push_back(core.weights().manage(param));
    }
  }
}

OwnedOptimizer::Tensors OwnedOptimizer::gradients(uint64_t context_id) const {
  Tensors grads = gradients_of(core_, context_id, params_);
  return std::ranges::any_of(grads, &at::Tensor::defined) ? grads : Tensors();
}

// An assignment to `.data`, by the user or a Python optimizer, moves a
// parameter.
void OwnedOptimizer::follow_moves(uint64_t now) {
  for (size_t i = 0; i < params_.size(); ++i) {
    if (!weights_[i]->underlies(params_[i])) {
      weights_[i] = core_.weights().manage(params_[i]);
      if (!hogwild_) {
        weights_[i]->preserve_pins(now);
      }
    }
  }
}

// In the order of their addresses, which is the order of locking.
std::vector<Weight*> OwnedOptimizer::weights_to_update(const Tensors& grads) {
  std::vector<Weight*> weights;
  for (size_t i = 0; i < grads.size(); ++i) {
    if (grads[i].defined()) {
      weights.push_back(weights_[i].get());
    }
  }
  std::ranges::sort(weights);
  weights.erase(std::ranges::unique(weights).begin(), weights.end());
  return weights;
}

double OwnedOptimizer::squared_norm(uint64_t context_id,
                                    const Settings& settings) {
  const Tensors grads = gradients(context_id);
  const std::lock_guard lock(mutex_);
  return grads.empty() ? 0 : measure(settings, grads);
}

bool OwnedOptimizer::step(uint64_t context_id, const Settings& settings,
                          std::optional<double> grad_norm) {
  const Tensors grads = gradients(context_id);
  if (grads.empty()) {
    return false;
  }
  std::optional<WeightsLock::Writing> writing;
  if (!hogwild_) {
    // A little early, so that the caller hears the reason.
    writing.emplace(core_.weights().lock(), 0.9 * core_.options().rpc_timeout);
  }
  const std::lock_guard lock(mutex_);
  std::vector<std::unique_lock<std::mutex>> locks;
  const uint64_t now = core_.weights().tick();
  follow_moves(now);
  for (Weight* weight : weights_to_update(grads)) {
    if (locks_) {
      locks.emplace_back(weight->update_mutex);
    }
    if (hogwild_) {
      weight->hogwild = true;
    } else {
      weight->preserve_pins(now);
    }
  }
  apply(settings, grads, grad_norm);
  locks.clear();
  follow_moves(now);
  return true;
}

void OwnedOptimizer::zero_grad(uint64_t context_id) {
  drop_gradients(core_, context_id, params_);
}

std::vector<NamedTensors> OwnedOptimizer::state() {
  const std::lock_guard lock(mutex_);
  return copy_state();
}

std::string OwnedOptimizer::save(const std::string& request) {
  std::unique_lock lock(mutex_);
  const checkpoint::Value::List states = export_state();
  lock.unlock();
  std::vector<checkpoint::detail::PartPtr> parts;
  for (const checkpoint::Value& state : states) {
    parts.push_back(checkpoint::detail::part_of(state));
  }
  return checkpoint::detail::serve_save(parts, request);
}

void OwnedOptimizer::load(const std::string& request) {
  const checkpoint::Value::List states =
      checkpoint::detail::serve_read(request);
  const std::lock_guard lock(mutex_);
  import_state(states);
}

void add_optimizer_builtins(Functions& functions) {
  using Settings = OwnedOptimizer::Settings;
  functions.add(kMakeOptimizer, [](Agent& agent, const Blueprint& blueprint) {
    return std::pair(OwnedRef(agent, std::make_shared<NativeOptimizer>(
                                         core_of(agent), blueprint)),
                     std::string());
  });
  functions.add(kSquaredNorm, [](const OwnedRef& self, uint64_t context_id,
                                 const Settings& settings) {
    return self.local_value()->squared_norm(context_id, settings);
  });
  functions.add(kStep,
                [](const OwnedRef& self, uint64_t context_id,
                   const Settings& settings, std::optional<double> norm) {
                  return self.local_value()->step(context_id, settings, norm);
                });
  functions.add(kZeroGrad, [](const OwnedRef& self, uint64_t context_id) {
    self.local_value()->zero_grad(context_id);
  });
  functions.add(
      kState, [](const OwnedRef& self) { return self.local_value()->state(); });
  functions.add(kSaveState,
                [](const OwnedRef& self, const std::string& request) {
                  return self.local_value()->save(request);
                });
  functions.add(kLoadState,
                [](const OwnedRef& self, const std::string& request) {
                  self.local_value()->load(request);
                });
}

}  // namespace costep::rpc::detail
