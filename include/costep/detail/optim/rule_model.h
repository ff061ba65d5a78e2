#pragma once

// Include this to use a rule of your own wherever an AnyRule is taken. It
// compiles the rule's kernels, for every instruction set and storage format.
// costep/rules/rule.h gives the contract and examples/lion.cpp an example.

#include <algorithm>
#include <functional>
#include <numeric>

#include "costep/detail/kernels/update.h"
#include "costep/detail/optim/tensor_number.h"
#include "costep/error.h"
#include "costep/optim/any_rule.h"

namespace costep::detail {

template <class Rule>
class RuleModel final : public ErasedRule {
 public:
  explicit RuleModel(const Rule& rule) : rule_(rule) {
    options_of(rule_).check();
    if constexpr (requires { rule.conflict(); }) {
      if (const char* conflict = rule.conflict()) {
        refuse(Rule::kName, ": ", conflict);
      }
    }
    type = &typeid(Rule);
    value = &rule_;
    name = Rule::kName;
    lr = rule.lr;
    slots.fill({.used = false});
    std::ranges::copy(rule.slots(), slots.begin());
    if constexpr (requires { Rule::kScalarName; }) {
      scalar_names[0] = Rule::kScalarName;
    } else if constexpr (requires { Rule::kCarried; }) {
      scalar_names = Rule::kCarried;
    }
    is_whole = kIsWhole;
    if constexpr (requires { Rule::kCountsSteps; }) {
      counts_steps = Rule::kCountsSteps;
    }
    if constexpr (requires { rule.maximize; }) {
      maximize = rule.maximize;
    }
    if constexpr (requires { rule.sparse(); }) {
      sparse = rule.sparse();
    }
  }

  OptionMap options() const override {
    Rule copy = rule_;
    return options_of(copy).read();
  }

  std::shared_ptr<const ErasedRule> with(
      const OptionMap& changes) const override {
    Rule copy = rule_;
    options_of(copy).assign(changes);
    return std::make_shared<RuleModel>(copy);
  }

  Scalars advance(Scalars before, [[maybe_unused]] double step) const override {
    if constexpr (requires { Rule::kScalarName; }) {
      before[0] =
          step == 0 ? 1 : static_cast<float>(rule_.advance(before[0], step));
    } else if constexpr (requires { Rule::kCarried; }) {
      before = rule_.carry(step);
    }
    return before;
  }

  void update(kernels::Isa isa, kernels::Format format, double scale,
              std::span<const kernels::Span> spans) const override {
    if constexpr (!kIsWhole) {
      kernels::update(rule_, isa, format, scale, spans);
    }
  }

  void update(const Progress& now, TensorNumber& param,
              const TensorNumber& grad, TensorNumber* state) const override {
    if constexpr (!kIsWhole) {
      const typename Rule::template Update<double> constants(rule_, now);
      constants(param, grad, state);
    }
  }

  void update(std::span<const WholeTensor> batch) const override {
    if constexpr (kIsWhole) {
      update_each(batch);
    }
  }

  std::optional<Shape> shape([[maybe_unused]] int slot,
                             Extents sizes) const override {
    if constexpr (requires { rule_.shape(slot, sizes); }) {
      return rule_.shape(slot, sizes);
    } else {
      return Shape(sizes.begin(), sizes.end());
    }
  }

  const char* refusal([[maybe_unused]] Extents sizes) const override {
    if constexpr (requires { rule_.refusal(sizes); }) {
      return rule_.refusal(sizes);
    } else {
      return nullptr;
    }
  }

  double cost(Extents sizes) const override {
    if constexpr (requires { rule_.cost(sizes); }) {
      return rule_.cost(sizes);
    } else {
      return std::accumulate(sizes.begin(), sizes.end(), 1.0,
                             std::multiplies<double>{});
    }
  }

 private:
  static constexpr bool kIsWhole =
      !requires { typename Rule::template Update<double>; };

  void update_each(auto batch) const {
    if constexpr (requires { rule_.update(batch); }) {
      rule_.update(batch);
    } else {
      for (const auto& tensor : batch) {
        rule_.update(tensor);
      }
    }
  }

  static OptionList options_of(Rule& rule) {
    OptionList list(Rule::kName);
    rule.options(list);
    return list;
  }

  Rule rule_;
};

template <class Rule>
std::shared_ptr<const ErasedRule> erase_rule(const Rule& rule) {
  return std::make_shared<RuleModel<Rule>>(rule);
}

}  // namespace costep::detail
