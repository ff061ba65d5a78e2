#pragma once

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include "costep/optim/param_group.h"

namespace costep::detail {

/// The key of the float32 copy of a half-precision parameter.
inline constexpr const char* kMasterName = "master_weight";

/// The dtype of the state that `group` keeps for parameters of `dtype`.
inline c10::ScalarType state_dtype(const ParamGroup& group,
                                   c10::ScalarType dtype) {
  if (group.master_weights && (dtype == at::kHalf || dtype == at::kBFloat16)) {
    return at::kFloat;
  }
  return group.master_weights && dtype == at::kComplexHalf ? at::kComplexFloat
                                                           : dtype;
}

/// Makes the tensors that are created in its scope ordinary ones, whatever the
/// caller's mode: state outlives the step that creates it.
struct StateMode {
  c10::InferenceMode inference{false};
  c10::NoGradGuard no_grad;
};

/// What a rule remembers about one parameter, or about one shard of it. Tensors
/// are undefined until a step needs them.
struct ParamState {
  at::Tensor step;    ///< float32, no dimensions, on the CPU
  at::Tensor scalar;  ///< likewise
  std::array<at::Tensor, kMaxSlots> slots;
  at::Tensor master;

  /// Set by a step that replaced any of the tensors.
  bool renewed = false;

  /// The tensors that have a value for each element of the parameter.
  std::array<at::Tensor*, kMaxSlots + 1> per_element();

  /// A renewed state that shares only those with this one.
  ParamState with_own_counters() const;

  /// The count in `step`, or 0.
  double steps() const;

  /// Whether a step can use this state as it is.
  bool fits(const ParamGroup& group, const at::Tensor& param) const;

  /// This state with what is missing created, and with the dtype and device
  /// that `param` calls for. Refuses tensors of another shape.
  ParamState completed(const ParamGroup& group, const at::Tensor& param,
                       std::size_t index) const;

  /// The tensors themselves, not copies.
  NamedTensors named(const ErasedRule& rule) const;

  /// The state made of the given tensors. Refuses a name that the rule lacks.
  static ParamState from_named(const ErasedRule& rule,
                               const NamedTensors& tensors, std::size_t index);

  /// A copy of a saved state, laid out like `param`. Refuses one that is not a
  /// whole state of this parameter under the group's rule.
  static ParamState restored(const ParamGroup& group, const at::Tensor& param,
                             const NamedTensors& saved, std::size_t index);
};

/// The keys that a state of `rule` can have.
std::vector<const char*> state_names(const ErasedRule& rule);

}  // namespace costep::detail
