// LibTorch's own optimizers. Each is checked and stored as costep's rule of the
// same name, so their checkpoints are exchangeable.

#include <ATen/ops/scalar_tensor.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include "costep/checkpoint/parts/optimizer_part.h"

namespace costep::checkpoint::detail {
namespace {

namespace optim = torch::optim;

/// Calls `visit(name, field)` for each field of a LibTorch options or state.
void for_each_field(auto& object, const auto& visit) {
#define COSTEP_VISIT(name)                     \
  if constexpr (requires { object.name(); }) { \
    visit(#name, object.name());               \
  }
  COSTEP_VISIT(lr)
  COSTEP_VISIT(alpha)
  COSTEP_VISIT(amsgrad)
  COSTEP_VISIT(betas)
  COSTEP_VISIT(centered)
  COSTEP_VISIT(dampening)
  COSTEP_VISIT(eps)
  COSTEP_VISIT(initial_accumulator_value)
  COSTEP_VISIT(lr_decay)
  COSTEP_VISIT(momentum)
  COSTEP_VISIT(nesterov)
  COSTEP_VISIT(weight_decay)

  COSTEP_VISIT(step)
  COSTEP_VISIT(exp_avg)
  COSTEP_VISIT(exp_avg_sq)
  COSTEP_VISIT(grad_avg)
  COSTEP_VISIT(max_exp_avg_sq)
  COSTEP_VISIT(momentum_buffer)
  COSTEP_VISIT(square_avg)
  COSTEP_VISIT(sum)
#undef COSTEP_VISIT
}

using Betas = std::tuple<double, double>;

OptionMap options_in(const auto& options) {
  OptionMap map;
  for_each_field(options, [&]<class T>(const char* name, const T& field) {
    if constexpr (std::same_as<T, Betas>) {
      map.emplace(name, std::array{std::get<0>(field), std::get<1>(field)});
    } else {
      map.emplace(name, field);
    }
  });
  return map;
}

void set_options_in(auto& options, const ParamGroup& group) {
  OptionMap rest = group.rule.options();
  for_each_field(options, [&]<class T>(const char* name, T& field) {
    const OptionValue value = rest.extract(name).mapped();
    if constexpr (std::same_as<T, Betas>) {
      field = std::tuple_cat(std::get<std::array<double, 2>>(value));
    } else {
      field = std::get<T>(value);
    }
  });
  for (const auto& [name, value] : rest) {
    if (value == OptionValue(true)) {
      fail("it was saved with ", name, ", which LibTorch's optimizer lacks");
    }
  }
}

Value state_in(const auto& state) {
  Value::Dict dict;
  for_each_field(state, [&]<class T>(const char* name, const T& field) {
    if constexpr (std::integral<T>) {
      dict.emplace_back(name, at::scalar_tensor(field, at::kFloat));
    } else if (field.defined()) {
      dict.emplace_back(name, field);
    }
  });
  return dict;
}

void set_state_in(auto& state, NamedTensors tensors) {
  for_each_field(state, [&]<class T>(const char* name, T& field) {
    if constexpr (std::integral<T>) {
      field = tensors.at(name).item().toLong();
    } else {
      field = tensors[name];
    }
  });
}

template <class Options, class ParamState>
class LibTorchPart final : public OptimizerPart {
 public:
  LibTorchPart(const char* rule, optim::Optimizer& optimizer,
               std::optional<std::vector<at::Tensor>> all)
      : rule_(rule), optimizer_(&optimizer), all_(std::move(all)) {}

 private:
  using States =
      std::remove_cvref_t<decltype(std::declval<optim::Optimizer&>().state())>;

  static Options& options_of(optim::OptimizerParamGroup& group) {
    return static_cast<Options&>(group.options());
  }

  std::vector<ParamGroup> groups() const {
    std::vector<ParamGroup> groups;
    for (optim::OptimizerParamGroup& group : optimizer_->param_groups()) {
      groups.push_back({all_.value_or(group.params()),
                        AnyRule::named(rule_, options_in(options_of(group)))});
    }
    return groups;
  }

  /// Calls `visit(group, param, is_own)` for each parameter.
  void for_each_param(const std::vector<ParamGroup>& groups,
                      const auto& visit) const {
    std::set<const void*> own;
    for (const optim::OptimizerParamGroup& group : optimizer_->param_groups()) {
      for (const at::Tensor& param : group.params()) {
        own.insert(param.unsafeGetTensorImpl());
      }
    }
    for (const ParamGroup& group : groups) {
      for (const at::Tensor& param : group.params) {
        visit(group, param, own.contains(param.unsafeGetTensorImpl()));
      }
    }
  }

  Outline outline() override {
    Outline present;
    std::ranges::transform(groups(), std::back_inserter(present.groups),
                           outline_of);
    return present;
  }

  Json::Array save_states(const std::string& path, Writer& writer) override {
    const States& states = optimizer_->state();
    Json::Array nodes;
    for_each_param(
        groups(), [&](const ParamGroup&, const at::Tensor& param, bool is_own) {
          const auto found = states.find(param.unsafeGetTensorImpl());
          const Value state =
              found == states.end()
                  ? Value::Dict()
                  : state_in(static_cast<const ParamState&>(*found->second));
          nodes.push_back(
              is_own ? writer.encode(state, c10::str(path, ".", nodes.size()))
                     : tagged(kAbsentTag));
        });
    return nodes;
  }

  Change prepare(const SavedOptimizer& saved, Reader& reader) override {
    std::vector<ParamGroup> loaded = with_options(groups(), saved.options);
    std::vector<Options> before;
    std::vector<Options> after;
    for (optim::OptimizerParamGroup& group : optimizer_->param_groups()) {
      ParamGroup& from = loaded[before.size()];
      from.master_weights = false;
      before.push_back(options_of(group));
      set_options_in(after.emplace_back(before.back()), from);
    }
    const auto states = std::make_shared<States>();
    std::size_t count = 0;
    for_each_param(loaded, [&](const ParamGroup& group, const at::Tensor& param,
                               bool is_own) {
      const std::size_t index = count++;
      const NamedTensors tensors =
          is_own ? named_tensors(reader.decode(saved.states.at(index)))
                 : NamedTensors();
      // Adagrad alone does not create its state when it first needs it.
      if (!tensors.empty() ||
          (is_own && std::same_as<Options, optim::AdagradOptions>)) {
        auto state = std::make_unique<ParamState>();
        set_state_in(*state, costep::detail::ParamState::restored(
                                 group, param, tensors, index)
                                 .completed(group, param, index)
                                 .named(group.rule.erased()));
        states->emplace(param.unsafeGetTensorImpl(), std::move(state));
      }
    });
    const auto swap_in = [&](std::vector<Options> options) {
      return [optimizer = optimizer_, states, options = std::move(options)] {
        std::swap(optimizer->state(), *states);
        for (std::size_t g = 0; g < options.size(); ++g) {
          options_of(optimizer->param_groups()[g]) = options[g];
        }
      };
    };
    return {swap_in(std::move(after)), swap_in(std::move(before))};
  }

  const char* rule_;
  optim::Optimizer* optimizer_;
  std::optional<std::vector<at::Tensor>> all_;
};

/// Null unless `optimizer` is a `Class`.
template <class Class, class Options, class ParamState>
PartPtr as_part(const char* rule, optim::Optimizer& optimizer,
                const std::optional<std::vector<at::Tensor>>& all) {
  if (dynamic_cast<Class*>(&optimizer) == nullptr) {
    return nullptr;
  }
  return std::make_shared<LibTorchPart<Options, ParamState>>(rule, optimizer,
                                                             all);
}

}  // namespace

PartPtr libtorch_part(optim::Optimizer& optimizer,
                      const std::optional<std::vector<at::Tensor>>& all) {
  const std::array candidates{
      as_part<optim::SGD, optim::SGDOptions, optim::SGDParamState>(
          "SGD", optimizer, all),
      as_part<optim::Adam, optim::AdamOptions, optim::AdamParamState>(
          "Adam", optimizer, all),
      as_part<optim::AdamW, optim::AdamWOptions, optim::AdamWParamState>(
          "AdamW", optimizer, all),
      as_part<optim::RMSprop, optim::RMSpropOptions, optim::RMSpropParamState>(
          "RMSprop", optimizer, all),
      as_part<optim::Adagrad, optim::AdagradOptions, optim::AdagradParamState>(
          "Adagrad", optimizer, all)};
  for (const PartPtr& part : candidates) {
    if (part) {
      return part;
    }
  }
  refuse(
      "of LibTorch's optimizers, a checkpoint can hold SGD, Adam, AdamW, "
      "RMSprop and Adagrad");
}

}  // namespace costep::checkpoint::detail
