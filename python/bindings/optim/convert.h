#pragma once

#include <string>
#include <vector>

#include "bindings/common.h"
#include "costep/optim/param_state.h"

namespace costep::python {

/// The tensor in `object`, or an undefined one for None.
at::Tensor tensor_or_none(py::handle object, const char* what);

/// Reads a parameter group's options from its dict.
class OptionReader {
 public:
  /// `rule` is that of the groups which name no "rule" of their own.
  explicit OptionReader(std::string rule) : rule_(std::move(rule)) {}

  /// The rule of that name, with its default options.
  const AnyRule& named(const std::string& name) const {
    return kinds_.at(name).defaults;
  }

  /// The group's rule, with its default options.
  const AnyRule& rule_of(py::handle dict) const {
    return kind_of(dict).defaults;
  }

  /// Sets the options of `group`. It builds a new rule only if they differ from
  /// `known`, the values that were last read for this group.
  void read(py::handle dict, ParamGroup& group,
            std::vector<OptionValue>& known) const;

  /// A group with the parameters of `dict`, and its rule's default options.
  ParamGroup params_from(py::handle dict) const;

  /// A group with the parameters and options of `dict`.
  ParamGroup group_from(py::handle dict) const;

 private:
  struct Field {
    std::string name;
    py::str key;
    OptionValue fallback;
  };

  struct Kind {
    AnyRule defaults;
    std::vector<Field> fields;
  };

  const Kind& kind_of(py::handle dict) const;
  static OptionValue value_of(const Field& field, const ParamGroup& group,
                              py::handle dict);

  std::string rule_;
  mutable std::map<std::string, Kind> kinds_;  // by the rule's name
};

/// Refuses a state that lacks a tensor which no option turns off.
void check_whole(const detail::ErasedRule& defaults, const NamedTensors& state,
                 std::size_t index);

/// The entries of one parameter's state dict that `rule` keeps.
NamedTensors read_state(const detail::ErasedRule& rule, py::handle dict);

/// Makes `dict` hold `state`. Entries that are no rule's stay.
void write_state(const detail::ErasedRule& rule,
                 const detail::ParamState& state, const py::dict& dict);

}  // namespace costep::python
