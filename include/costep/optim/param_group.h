#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "costep/optim/any_rule.h"

namespace costep {

/// The state of one parameter, under the names that torch.optim uses.
using NamedTensors = std::map<std::string, at::Tensor, std::less<>>;

/// Parameters that share a rule and its options.
struct ParamGroup {
  std::vector<at::Tensor> params;
  AnyRule rule;

  /// Clips gradients inside the update. The norm is taken over all the
  /// optimizer's groups that set this.
  std::optional<double> max_grad_norm = std::nullopt;

  /// Keeps the state, and a copy of each parameter, in float32 where the
  /// parameter is float16 or bfloat16.
  bool master_weights = false;

  /// The rule's options, with "max_grad_norm" and "master_weights" if set.
  OptionMap options() const;

  /// Replaces the options in `changes`, or refuses and replaces none.
  void set_options(const OptionMap& changes);
};

namespace detail {

/// Refuses a `max_grad_norm` that is not positive.
void check_max_grad_norm(std::optional<double> max_grad_norm);

/// Refuses a tensor that cannot be parameter number `index`.
void check_param(const at::Tensor& param, std::size_t index);

}  // namespace detail
}  // namespace costep
