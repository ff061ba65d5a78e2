#include "bindings/optim/convert.h"

#include <ATen/ops/scalar_tensor.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/autograd/python_variable.h>

namespace costep::python {
namespace {

std::string repr_of(py::handle object) { return py::repr(object); }

/// The value under `key`, or a null handle.
py::handle lookup(py::handle dict, const char* key) {
  return PyDict_GetItemString(dict.ptr(), key);
}

/// Takes whatever has __float__, as tensors of one element do.
double number_from(py::handle object, std::string_view name) {
  const double value = PyFloat_AsDouble(object.ptr());
  if (value == -1 && PyErr_Occurred() != nullptr) {
    PyErr_Clear();
    detail::refuse(name, " must be a number, but is ", repr_of(object));
  }
  return value;
}

bool flag_from(py::handle object) {
  return object && object.cast<py::object>().cast<py::bool_>();
}

/// An option is a plain number in the rule, so autograd cannot follow it.
double option_from(py::handle object, const std::string& name,
                   const ParamGroup& group) {
  if (group.differentiable && THPVariable_Check(object.ptr()) &&
      THPVariable_Unpack(object.ptr()).requires_grad()) {
    detail::refuse("differentiable=True gives no gradient for an option, but ",
                   name, " requires one");
  }
  return number_from(object, name);
}

/// Reads the options that belong to no rule.
void read_common(py::handle dict, ParamGroup& group) {
  if (flag_from(lookup(dict, "capturable"))) {
    detail::refuse(group.rule.name(), " does not support capturable=True");
  }
  ParamGroup read{{}, group.rule};
  if (const py::handle given = lookup(dict, "max_grad_norm");
      given && !given.is_none()) {
    read.max_grad_norm = number_from(given, "max_grad_norm");
  }
  if (const py::handle given = lookup(dict, "state_dtype");
      given && !given.is_none()) {
    if (!THPDtype_Check(given.ptr())) {
      detail::refuse("state_dtype must be a dtype, such as torch.int8, but is ",
                     repr_of(given));
    }
    read.state_dtype = reinterpret_cast<THPDtype*>(given.ptr())->scalar_type;
  }
  read.master_weights = flag_from(lookup(dict, "master_weights"));
  read.stochastic_rounding = flag_from(lookup(dict, "stochastic_rounding"));
  read.differentiable = flag_from(lookup(dict, "differentiable"));
  detail::check_options(read);
  read.params = std::move(group.params);
  group = std::move(read);
}

}  // namespace

at::Tensor tensor_or_none(py::handle object, const char* what) {
  if (object.is_none()) {
    return {};
  }
  if (!THPVariable_Check(object.ptr())) {
    throw py::type_error(c10::str(what, " must be a tensor, not ",
                                  Py_TYPE(object.ptr())->tp_name));
  }
  return THPVariable_Unpack(object.ptr());
}

const OptionReader::Kind& OptionReader::kind_of(py::handle dict) const {
  const py::handle given = lookup(dict, "rule");
  const std::string name = given ? py::str(given).cast<std::string>() : rule_;
  if (const auto known = kinds_.find(name); known != kinds_.end()) {
    return known->second;
  }
  Kind kind{AnyRule::named(name), {}};
  for (const auto& [option, value] : kind.defaults.options()) {
    kind.fields.push_back({option, py::str(option), value});
  }
  return kinds_.emplace(name, std::move(kind)).first->second;
}

OptionValue OptionReader::value_of(const Field& field, const ParamGroup& group,
                                   py::handle dict) {
  const auto given = py::reinterpret_borrow<py::object>(
      PyDict_GetItem(dict.ptr(), field.key.ptr()));
  // Checkpoints of older PyTorch versions lack the newer flags.
  if (std::holds_alternative<bool>(field.fallback)) {
    return given ? flag_from(given) : field.fallback;
  }
  if (std::holds_alternative<std::string>(field.fallback)) {
    return given && !given.is_none() ? py::str(given).cast<std::string>()
                                     : field.fallback;
  }
  if (!given) {
    detail::refuse("the parameter group lacks '", field.name, "', which ",
                   group.rule.name(), " needs");
  }
  if (std::holds_alternative<double>(field.fallback) ||
      std::holds_alternative<std::int64_t>(field.fallback)) {
    return option_from(given, field.name, group);
  }
  if (PySequence_Size(given.ptr()) < 0) {
    PyErr_Clear();
    return option_from(given, field.name, group);  // which the rule refuses
  }
  OptionTuple numbers;
  for (const py::handle item : given) {
    numbers.push_back(
        item.is_none() ? std::nullopt
                       : std::optional(option_from(item, field.name, group)));
  }
  return numbers;
}

void OptionReader::read(py::handle dict, ParamGroup& group,
                        std::vector<OptionValue>& known) const {
  const auto& [defaults, fields] = kind_of(dict);
  if (defaults.name() != group.rule.name()) {
    detail::refuse("a group's rule cannot change, but ", group.rule.name(),
                   " has become ", defaults.name());
  }
  read_common(dict, group);
  std::vector<OptionValue> values;
  values.reserve(fields.size());
  for (const Field& field : fields) {
    values.push_back(value_of(field, group, dict));
  }
  if (values != known) {
    OptionMap options;
    for (std::size_t i = 0; i < values.size(); ++i) {
      options.emplace(fields[i].name, values[i]);
    }
    group.rule = defaults.with(options);
    known = std::move(values);
  }
}

ParamGroup OptionReader::params_from(py::handle dict) const {
  const py::object params = dict.cast<py::dict>()["params"];
  ParamGroup group{{}, rule_of(dict)};
  group.differentiable = flag_from(lookup(dict, "differentiable"));
  for (const py::handle param : params) {
    group.params.push_back(tensor_or_none(param, "a parameter"));
  }
  return group;
}

void check_whole(const detail::ErasedRule& defaults, const NamedTensors& state,
                 std::size_t index) {
  std::vector<const char*> needed{"step", defaults.scalar_names[0],
                                  defaults.scalar_names[1]};
  for (const Slot& slot : defaults.slots) {
    needed.push_back(slot.used && !defaults.is_whole ? slot.name : nullptr);
  }
  for (const char* name : needed) {
    if (name != nullptr && defaults.counts_steps && !state.empty() &&
        !state.contains(name)) {
      detail::refuse("the state of parameter ", index, " lacks '", name,
                     "', which ", defaults.name, " needs");
    }
  }
}

ParamGroup OptionReader::group_from(py::handle dict) const {
  ParamGroup group = params_from(dict);
  std::vector<OptionValue> none;
  read(dict, group, none);
  return group;
}

NamedTensors read_state(const detail::ErasedRule& rule, py::handle dict) {
  if (PyDict_Check(dict.ptr()) == 0) {
    detail::refuse("the state of a parameter must be a dict, not ",
                   Py_TYPE(dict.ptr())->tp_name);
  }
  NamedTensors tensors;
  for (const char* name : detail::state_names(rule)) {
    const py::handle value = lookup(dict, name);
    if (value && !value.is_none()) {
      tensors.emplace(
          name, THPVariable_Check(value.ptr())
                    ? THPVariable_Unpack(value.ptr())
                    : at::scalar_tensor(number_from(value, name), at::kDouble));
    }
  }
  return tensors;
}

void write_state(const detail::ErasedRule& rule,
                 const detail::ParamState& state, const py::dict& dict) {
  const NamedTensors tensors = state.named(rule);
  for (const char* name : detail::state_names(rule)) {
    if (const auto found = tensors.find(name); found != tensors.end()) {
      dict[name] =
          py::reinterpret_steal<py::object>(THPVariable_Wrap(found->second));
    } else {
      dict.attr("pop")(name, py::none());
    }
  }
}

}  // namespace costep::python
