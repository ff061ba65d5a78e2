#include "costep/optim/param_state.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/scalar_tensor.h>

#include <algorithm>

#include "costep/base/pages.h"
#include "costep/error.h"
#include "costep/optim/inspect.h"

namespace costep::detail {
namespace {

/// Calls `visit(name, tensor)` for each tensor that the rule can have.
void for_each_tensor(const ErasedRule& rule, auto& state, const auto& visit) {
  if (rule.counts_steps) {
    visit("step", state.step);
  }
  if (rule.scalar_name != nullptr) {
    visit(rule.scalar_name, state.scalar);
  }
  for (int k = 0; k < kMaxSlots && rule.slots[k].name != nullptr; ++k) {
    visit(rule.slots[k].name, state.slots[k]);
  }
  visit(kMasterName, state.master);
}

bool is_number(const at::Tensor& tensor) {
  return tensor.defined() && tensor.scalar_type() == at::kFloat &&
         is_plain(tensor) && tensor.dim() == 0;
}

bool matches(const at::Tensor& tensor, const at::Tensor& param,
             c10::ScalarType dtype) {
  return tensor.defined() && tensor.scalar_type() == dtype &&
         same_sizes(tensor, param) &&
         ((is_plain(tensor) && is_plain(param)) ||
          (tensor.device() == param.device() &&
           tensor.layout() == at::kStrided));
}

/// An uninitialised tensor laid out like `param`. Each step streams through all
/// of it, so a large one asks for huge pages, which spare address translation.
at::Tensor allocate_like(const at::Tensor& param, c10::ScalarType dtype) {
  at::Tensor tensor = at::empty_like(param, dtype);
  if (is_plain(tensor)) {
    ask_for_huge_pages(tensor.mutable_data_ptr(), tensor.nbytes());
  }
  return tensor;
}

at::Tensor copy_number(const at::Tensor& tensor, const char* name,
                       std::size_t index) {
  if (tensor.numel() != 1) {
    refuse("state '", name, "' of parameter ", index,
           " must be one number, but has shape ", tensor.sizes());
  }
  const auto value = tensor.item<double>();
  if (std::string_view(name) == "step" && !(value >= 0)) {
    refuse("state 'step' of parameter ", index,
           " must not be negative, but is ", value);
  }
  return at::scalar_tensor(value, at::kFloat);
}

at::Tensor copy_like(const at::Tensor& tensor, const at::Tensor& param,
                     c10::ScalarType dtype, const char* name,
                     std::size_t index) {
  if (tensor.sizes() != param.sizes()) {
    refuse("state '", name, "' of parameter ", index, " has shape ",
           tensor.sizes(), ", but the parameter has ", param.sizes());
  }
  if (tensor.is_complex() != param.is_complex()) {
    refuse("state '", name, "' of parameter ", index, " is ",
           tensor.scalar_type(), ", but the parameter is ",
           param.scalar_type());
  }
  return allocate_like(param, dtype)
      .copy_(tensor.is_sparse() ? tensor.to_dense() : tensor);
}

}  // namespace

std::array<at::Tensor*, kMaxSlots + 1> ParamState::per_element() {
  std::array<at::Tensor*, kMaxSlots + 1> tensors{&master};
  for (int k = 0; k < kMaxSlots; ++k) {
    tensors[k + 1] = &slots[k];
  }
  return tensors;
}

ParamState ParamState::with_own_counters() const {
  const StateMode mode;
  const auto copy = [](const at::Tensor& counter) {
    return counter.defined() ? counter.clone() : counter;
  };
  return {copy(step), copy(scalar), slots, master, /*renewed=*/true};
}

double ParamState::steps() const {
  if (is_number(step)) {
    return number_in(step);
  }
  return step.defined() ? step.item<double>() : 0;
}

bool ParamState::fits(const ParamGroup& group, const at::Tensor& param) const {
  const ErasedRule& rule = group.rule.erased();
  const c10::ScalarType dtype = state_dtype(group, param.scalar_type());
  for (int k = 0; k < kMaxSlots; ++k) {
    if (rule.slots[k].used && !matches(slots[k], param, dtype)) {
      return false;
    }
  }
  return (!rule.counts_steps || is_number(step)) &&
         (rule.scalar_name == nullptr || is_number(scalar)) &&
         (dtype == param.scalar_type() ? !master.defined()
                                       : matches(master, param, dtype));
}

[[gnu::noinline]] ParamState ParamState::completed(const ParamGroup& group,
                                                   const at::Tensor& param,
                                                   std::size_t index) const {
  const StateMode mode;
  const ErasedRule& rule = group.rule.erased();
  const c10::ScalarType dtype = state_dtype(group, param.scalar_type());
  ParamState next = *this;
  next.renewed = true;
  if (rule.counts_steps && !is_number(step)) {
    next.step = step.defined() ? copy_number(step, "step", index)
                               : at::scalar_tensor(0, at::kFloat);
  }
  if (rule.scalar_name != nullptr && !is_number(scalar)) {
    next.scalar = scalar.defined()
                      ? copy_number(scalar, rule.scalar_name, index)
                      : at::scalar_tensor(1, at::kFloat);
  }
  for (int k = 0; k < kMaxSlots; ++k) {
    const Slot& slot = rule.slots[k];
    if (!slot.used || matches(slots[k], param, dtype)) {
      continue;
    }
    if (slots[k].defined()) {
      next.slots[k] = copy_like(slots[k], param, dtype, slot.name, index);
    } else if (param.is_complex()) {
      next.slots[k] = allocate_like(param, dtype)
                          .fill_(c10::complex(slot.initial, slot.initial));
    } else {
      next.slots[k] = allocate_like(param, dtype).fill_(slot.initial);
    }
  }
  if (dtype == param.scalar_type()) {
    next.master.reset();
  } else if (!matches(master, param, dtype)) {
    next.master = copy_like(master.defined() ? master : param, param, dtype,
                            kMasterName, index);
  }
  return next;
}

NamedTensors ParamState::named(const ErasedRule& rule) const {
  NamedTensors tensors;
  for_each_tensor(rule, *this, [&](const char* name, const at::Tensor& tensor) {
    if (tensor.defined()) {
      tensors.emplace(name, tensor);
    }
  });
  return tensors;
}

ParamState ParamState::from_named(const ErasedRule& rule,
                                  const NamedTensors& tensors,
                                  std::size_t index) {
  NamedTensors rest = tensors;
  ParamState state;
  for_each_tensor(rule, state, [&](const char* name, at::Tensor& tensor) {
    if (const auto node = rest.extract(name)) {
      tensor = node.mapped();
    }
  });
  if (!rest.empty()) {
    refuse("the state of parameter ", index, " has '", rest.begin()->first,
           "', which ", rule.name, " does not keep");
  }
  return state;
}

ParamState ParamState::restored(const ParamGroup& group,
                                const at::Tensor& param,
                                const NamedTensors& saved, std::size_t index) {
  const StateMode mode;
  const ErasedRule& rule = group.rule.erased();
  const c10::ScalarType dtype = state_dtype(group, param.scalar_type());
  ParamState state = from_named(rule, saved, index);
  for_each_tensor(rule, state, [&](const char* name, at::Tensor& tensor) {
    const bool number = &tensor == &state.step || &tensor == &state.scalar;
    if (tensor.defined()) {
      tensor = number ? copy_number(tensor, name, index)
                      : copy_like(tensor, param, dtype, name, index);
      return;
    }
    const auto used = [&](const Slot& slot) {
      return slot.used && slot.name == name;
    };
    // A rule that counts no steps creates each slot when it first needs it.
    if (!saved.empty() && rule.counts_steps &&
        (number || std::ranges::any_of(rule.slots, used))) {
      refuse("the state of parameter ", index, " lacks '", name, "', which ",
             rule.name, " needs");
    }
  });
  if (dtype == param.scalar_type()) {
    state.master.reset();
  }
  return state;
}

std::vector<const char*> state_names(const ErasedRule& rule) {
  std::vector<const char*> names;
  const ParamState none;
  for_each_tensor(rule, none, [&](const char* name, const at::Tensor&) {
    names.push_back(name);
  });
  return names;
}

}  // namespace costep::detail
