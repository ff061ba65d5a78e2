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

  /// Stores the moments of SGD, Adam, AdamW or Muon as at::kFloat, as
  /// at::kBFloat16, or as at::kChar: a byte each, and a scale for each 256. A
  /// state that is loaded converts to it.
  std::optional<at::ScalarType> state_dtype = std::nullopt;

  /// Rounds half-precision weights and state up or down at random, so that on
  /// average nothing is lost. The draws depend on the step and the position.
  bool stochastic_rounding = false;

  /// Runs the update under autograd. Parameters then need not be leaves.
  bool differentiable = false;

  /// The rule's options, and those above that are set, except the last.
  /// "state_dtype" is "float32", "bfloat16" or "int8", and "" unsets it.
  OptionMap options() const;

  /// Replaces the options in `changes`, or refuses and replaces none.
  void set_options(const OptionMap& changes);
};

namespace detail {

/// Refuses options that do not suit the rule or each other.
void check_options(const ParamGroup& group);

/// Refuses a tensor that cannot be parameter number `index`.
void check_param(const at::Tensor& param, std::size_t index,
                 bool differentiable = false);

/// Refuses one of `sizes`, if the rule cannot take that.
void check_shape(const ErasedRule& rule, at::IntArrayRef sizes,
                 std::size_t index);

/// Whether an update depends on the step and on each element's position.
inline bool may_dither(const ParamGroup& group) {
  return group.stochastic_rounding || group.state_dtype;
}

}  // namespace detail
}  // namespace costep
