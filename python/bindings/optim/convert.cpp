#include "bindings/optim/convert.h"

#include <ATen/ops/scalar_tensor.h>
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

OptionReader::OptionReader(const AnyRule& defaults) : defaults_(defaults) {
  for (const auto& [name, value] : defaults.options()) {
    fields_.push_back({name, py::str(name), value});
  }
}

OptionValue OptionReader::value_of(const Field& field, py::handle dict) const {
  const auto given = py::reinterpret_borrow<py::object>(
      PyDict_GetItem(dict.ptr(), field.key.ptr()));
  // Checkpoints of older PyTorch versions lack the newer flags.
  if (std::holds_alternative<bool>(field.fallback)) {
    return given ? flag_from(given) : field.fallback;
  }
  if (!given) {
    detail::refuse("the parameter group lacks '", field.name, "', which ",
                   defaults_.name(), " needs");
  }
  if (std::holds_alternative<double>(field.fallback)) {
    return number_from(given, field.name);
  }
  if (PySequence_Size(given.ptr()) != 2) {
    PyErr_Clear();
    detail::refuse(field.name, " must be a pair of numbers, but is ",
                   repr_of(given));
  }
  const auto pair = py::reinterpret_borrow<py::sequence>(given);
  return std::array{number_from(py::object(pair[0]), field.name),
                    number_from(py::object(pair[1]), field.name)};
}

void OptionReader::read(py::handle dict, ParamGroup& group,
                        std::vector<OptionValue>& known) const {
  for (const char* unsupported : {"capturable", "differentiable"}) {
    if (flag_from(lookup(dict, unsupported))) {
      detail::refuse(defaults_.name(), " does not support ", unsupported,
                     "=True");
    }
  }
  std::optional<double> max_grad_norm;
  if (const py::handle given = lookup(dict, "max_grad_norm");
      given && !given.is_none()) {
    max_grad_norm = number_from(given, "max_grad_norm");
    detail::check_max_grad_norm(max_grad_norm);
  }
  std::vector<OptionValue> values;
  values.reserve(fields_.size());
  for (const Field& field : fields_) {
    values.push_back(value_of(field, dict));
  }
  if (values != known) {
    OptionMap options;
    for (std::size_t i = 0; i < values.size(); ++i) {
      options.emplace(fields_[i].name, values[i]);
    }
    group.rule = defaults_.with(options);
    known = std::move(values);
  }
  group.max_grad_norm = max_grad_norm;
  group.master_weights = flag_from(lookup(dict, "master_weights"));
}

ParamGroup OptionReader::params_from(py::handle dict) const {
  ParamGroup group{{}, defaults_};
  for (const py::handle param : dict.cast<py::dict>()["params"]) {
    group.params.push_back(tensor_or_none(param, "a parameter"));
  }
  return group;
}

void OptionReader::check_whole(const NamedTensors& state,
                               std::size_t index) const {
  const detail::ErasedRule& rule = defaults_.erased();
  std::vector<const char*> needed{"step", rule.scalar_name};
  for (const Slot& slot : rule.slots) {
    needed.push_back(slot.used ? slot.name : nullptr);
  }
  for (const char* name : needed) {
    if (name != nullptr && rule.counts_steps && !state.empty() &&
        !state.contains(name)) {
      detail::refuse("the state of parameter ", index, " lacks '", name,
                     "', which ", rule.name, " needs");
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
