#include "costep/optim/param_state.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/util/accumulate.h>
#include <c10/util/strides.h>

#include "costep/base/pages.h"
#include "costep/error.h"
#include "costep/optim/inspect.h"
#include "costep/optim/rounding.h"

namespace costep::detail {
namespace {

/// Calls `visit(name, tensor)` for each tensor that the rule can have.
void for_each_tensor(const ErasedRule& rule, auto& state, const auto& visit) {
  visit("step", state.step);
  for (int i = 0; i < 2 && rule.scalar_names[i] != nullptr; ++i) {
    visit(rule.scalar_names[i], state.scalars[i]);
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

/// The dtype and shape of one slot's tensor on this rank. Run::of_slot() says
/// where that tensor lies in the whole slot, so the two must agree.
class Form {
 public:
  Form(const ParamGroup& group, int k, const at::Tensor& param, const Run* run)
      : slot_(group.rule.erased().slots[k]),
        param_(param),
        dtype_(slot_dtype(group, slot_, param.scalar_type())),
        is_needed(slot_.used) {
    const ErasedRule& rule = group.rule.erased();
    if (dtype_ == at::kChar) {
      shape_ = Shape{kernels::coded_bytes(param.numel())};
    } else if (rule.is_whole && slot_.name != nullptr) {
      const at::IntArrayRef sizes = run != nullptr ? run->sizes : param.sizes();
      shape_ = rule.shape(k, sizes);
      is_needed &= shape_.has_value();
      if (shape_ && sizes == *shape_) {
        shape_.reset();
      } else if (shape_ && run != nullptr) {
        shape_ = Shape{param.numel() > 0 ? c10::multiply_integers(*shape_) : 0};
      }
    }
  }

  bool is_that_of(const at::Tensor& tensor) const {
    return shape_ ? tensor.defined() && tensor.scalar_type() == dtype_ &&
                        tensor.sizes() == *shape_ && tensor.is_contiguous() &&
                        tensor.device() == param_.device()
                  : matches(tensor, param_, dtype_);
  }

  at::Tensor create() const {
    const at::Tensor tensor = allocate();
    return param_.is_complex()
               ? tensor.fill_(c10::complex(slot_.initial, slot_.initial))
               : tensor.fill_(slot_.initial);
  }

  at::Tensor copy_of(const at::Tensor& tensor, std::size_t index) const {
    if (dtype_ == at::kChar && is_coded(tensor, slot_) &&
        tensor.sizes() == *shape_) {
      return allocate().copy_(tensor);
    }
    const at::Tensor values = decoded({}, tensor, slot_, param_.sizes());
    if (dtype_ == at::kChar) {
      return encoded(
          {}, copy_like(values, param_, at::kFloat, slot_.name, index), slot_);
    }
    if (shape_ && values.sizes() != *shape_) {
      refuse("state '", slot_.name, "' of parameter ", index, " has shape ",
             values.sizes(), ", but must have ", at::IntArrayRef(*shape_));
    }
    return shape_ ? allocate().copy_(values)
                  : copy_like(values, param_, dtype_, slot_.name, index);
  }

 private:
  at::Tensor allocate() const {
    return allocate_like(shape_ ? param_.new_empty({}).expand(*shape_) : param_,
                         dtype_);
  }

  const Slot& slot_;
  const at::Tensor& param_;
  c10::ScalarType dtype_;
  std::optional<Shape> shape_;  // unless it is like the parameter

 public:
  bool is_needed;
};

[[gnu::noinline]] bool has_form(const at::Tensor& tensor,
                                const ParamGroup& group, int k,
                                const at::Tensor& param, const Run* run) {
  const Form form(group, k, param, run);
  return !form.is_needed || form.is_that_of(tensor);
}

}  // namespace

Run Run::of_slot(const ErasedRule* rule, int slot,
                 c10::ScalarType dtype) const {
  if (dtype == at::kChar) {
    return {{kernels::coded_bytes(c10::multiply_integers(sizes))},
            {1},
            kernels::coded_bytes(begin),
            kernels::coded_bytes(end)};
  }
  const auto shape = rule != nullptr && rule->is_whole
                         ? rule->shape(slot, sizes)
                         : std::nullopt;
  if (!shape || *shape == sizes) {
    return *this;
  }
  // It belongs to the owner of the parameter.
  const std::int64_t count = c10::multiply_integers(*shape);
  const c10::DimVector dense = c10::contiguous_strides(*shape);
  return {*shape,
          {dense.begin(), dense.end()},
          begin > 0 ? count : 0,
          end > 0 ? count : 0};
}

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
  return {copy(step),
          {copy(scalars[0]), copy(scalars[1])},
          slots,
          master,
          /*renewed=*/true};
}

double ParamState::steps() const {
  if (is_number(step)) {
    return number_in(step);
  }
  return step.defined() ? step.item<double>() : 0;
}

bool ParamState::fits(const ParamGroup& group, const at::Tensor& param,
                      const Run* run) const {
  const ErasedRule& rule = group.rule.erased();
  const c10::ScalarType dtype = usual_state_dtype(group, param.scalar_type());
  const bool is_usual = !rule.is_whole && !group.state_dtype;
  for (int k = 0; k < kMaxSlots; ++k) {
    if (rule.slots[k].used &&
        !(is_usual ? matches(slots[k], param, dtype)
                   : has_form(slots[k], group, k, param, run))) {
      return false;
    }
  }
  return (!counts_steps(group) || is_number(step)) &&
         (rule.scalar_names[0] == nullptr || is_number(scalars[0])) &&
         (rule.scalar_names[1] == nullptr || is_number(scalars[1])) &&
         (dtype == param.scalar_type() ? !master.defined()
                                       : matches(master, param, dtype));
}

[[gnu::noinline]] ParamState ParamState::completed(const ParamGroup& group,
                                                   const at::Tensor& param,
                                                   std::size_t index,
                                                   const Run* run) const {
  const StateMode mode;
  const ErasedRule& rule = group.rule.erased();
  const c10::ScalarType dtype = usual_state_dtype(group, param.scalar_type());
  ParamState next = *this;
  next.renewed = true;
  const auto complete = [&](at::Tensor& number, const char* name, float first) {
    if (name != nullptr && !is_number(number)) {
      number = number.defined() ? copy_number(number, name, index)
                                : at::scalar_tensor(first, at::kFloat);
    }
  };
  complete(next.step, counts_steps(group) ? "step" : nullptr, 0);
  for (int i = 0; i < 2; ++i) {
    complete(next.scalars[i], rule.scalar_names[i], rule.advance({}, 0)[i]);
  }
  for (int k = 0; k < kMaxSlots; ++k) {
    if (const Form form(group, k, param, run);
        form.is_needed && !form.is_that_of(slots[k])) {
      next.slots[k] =
          slots[k].defined() ? form.copy_of(slots[k], index) : form.create();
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
                                const NamedTensors& saved, std::size_t index,
                                const Run* run) {
  const StateMode mode;
  const ErasedRule& rule = group.rule.erased();
  const c10::ScalarType dtype = usual_state_dtype(group, param.scalar_type());
  ParamState state = from_named(rule, saved, index);
  const auto restore = [&](at::Tensor& tensor, const char* name, bool is_needed,
                           const auto& copy) {
    if (tensor.defined()) {
      tensor = copy();
    } else if (is_needed && !saved.empty() && rule.counts_steps) {
      // A rule that counts no steps creates each slot when it first needs it.
      refuse("the state of parameter ", index, " lacks '", name, "', which ",
             rule.name, " needs");
    }
  };
  const auto restore_number = [&](at::Tensor& number, const char* name) {
    restore(number, name, name != nullptr,
            [&] { return copy_number(number, name, index); });
  };
  restore_number(state.step, "step");
  restore_number(state.scalars[0], rule.scalar_names[0]);
  restore_number(state.scalars[1], rule.scalar_names[1]);
  for (int k = 0; k < kMaxSlots; ++k) {
    const Form form(group, k, param, run);
    restore(state.slots[k], rule.slots[k].name, form.is_needed,
            [&] { return form.copy_of(state.slots[k], index); });
  }
  restore(state.master, kMasterName, false, [&] {
    return copy_like(state.master, param, dtype, kMasterName, index);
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
