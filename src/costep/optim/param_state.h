#pragma once

// A parameter's state has three kinds of tensor. *Counters* are single numbers:
// the step, and up to two scalars of the rule's. *Slots* are the rule's larger
// tensors, such as Adam's two moments. The *master* is a float32 copy of a
// half-precision parameter. Ranks divide the slots and the master, and each
// keeps all the counters.

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include "costep/optim/param_group.h"

namespace costep::detail {

/// The key of the float32 copy of a half-precision parameter.
inline constexpr const char* kMasterName = "master_weight";

/// The dtype of the state that `group` keeps for parameters of `dtype`, apart
/// from the option `state_dtype`.
inline c10::ScalarType usual_state_dtype(const ParamGroup& group,
                                         c10::ScalarType dtype) {
  if (group.master_weights && (dtype == at::kHalf || dtype == at::kBFloat16)) {
    return at::kFloat;
  }
  return group.master_weights && dtype == at::kComplexHalf ? at::kComplexFloat
                                                           : dtype;
}

inline c10::ScalarType slot_dtype(const ParamGroup& group, const Slot& slot,
                                  c10::ScalarType dtype) {
  return group.state_dtype && slot.moment != Moment::kNone
             ? *group.state_dtype
             : usual_state_dtype(group, dtype);
}

/// The noise of stochastic rounding depends on the step, so any rule that may
/// use it counts steps.
inline bool counts_steps(const ParamGroup& group) {
  return group.rule.erased().counts_steps || may_dither(group);
}

/// The elements from `begin` to `end` of a tensor, in the order of its memory.
/// A shard's tensors hold such runs, in one dimension.
struct Run {
  Shape sizes;
  Shape strides;
  std::int64_t begin = 0;
  std::int64_t end = 0;

  /// The run of a slot of `dtype` that goes with this run of its parameter.
  /// `rule` may be null, unless it needs whole tensors.
  Run of_slot(const ErasedRule* rule, int slot, c10::ScalarType dtype) const;
};

/// Makes the tensors that are created in its scope ordinary ones, whatever the
/// caller's mode: state outlives the step that creates it.
struct StateMode {
  c10::InferenceMode inference{false};
  c10::NoGradGuard no_grad;
};

/// What a rule remembers about one parameter, or about one shard of it. Tensors
/// are undefined until a step needs them.
struct ParamState {
  at::Tensor step;                    ///< float32, no dimensions, on the CPU
  std::array<at::Tensor, 2> scalars;  ///< likewise
  std::array<at::Tensor, kMaxSlots> slots;
  at::Tensor master;

  /// Set by a step that replaced any of the tensors.
  bool renewed = false;

  /// The master weights and then the slots: all that ranks divide.
  std::array<at::Tensor*, kMaxSlots + 1> per_element();

  /// A renewed state with copies of the counters, which shares the rest.
  ParamState with_own_counters() const;

  /// The count in `step`, or 0.
  double steps() const;

  // Where these take a `run`, `param` is that run of the parameter.

  /// Whether a step can use this state as it is.
  bool fits(const ParamGroup& group, const at::Tensor& param,
            const Run* run = nullptr) const;

  /// This state with what is missing created, and with the dtype and device
  /// that `param` calls for. Refuses tensors of another shape.
  ParamState completed(const ParamGroup& group, const at::Tensor& param,
                       std::size_t index, const Run* run = nullptr) const;

  /// The tensors themselves, not copies.
  NamedTensors named(const ErasedRule& rule) const;

  /// The state made of the given tensors. Refuses a name that the rule lacks.
  static ParamState from_named(const ErasedRule& rule,
                               const NamedTensors& tensors, std::size_t index);

  /// A copy of a saved state, laid out like `param`. Refuses one that is not a
  /// whole state of this parameter under the group's rule.
  static ParamState restored(const ParamGroup& group, const at::Tensor& param,
                             const NamedTensors& saved, std::size_t index,
                             const Run* run = nullptr);
};

/// The keys that a state of `rule` can have.
std::vector<const char*> state_names(const ErasedRule& rule);

}  // namespace costep::detail
