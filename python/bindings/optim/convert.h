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
  /// `defaults` says which options there are, and of what kind.
  explicit OptionReader(const AnyRule& defaults);

  /// Sets the options of `group`. It builds a new rule only if they differ from
  /// `known`, the values that were last read for this group.
  void read(py::handle dict, ParamGroup& group,
            std::vector<OptionValue>& known) const;

  /// A group with the parameters of `dict`, and the default options.
  ParamGroup params_from(py::handle dict) const;

  /// Refuses a state that lacks a tensor which no option turns off.
  void check_whole(const NamedTensors& state, std::size_t index) const;

  /// A group with the parameters and options of `dict`.
  ParamGroup group_from(py::handle dict) const;

 private:
  struct Field {
    std::string name;
    py::str key;
    OptionValue fallback;
  };

  OptionValue value_of(const Field& field, py::handle dict) const;

  AnyRule defaults_;
  std::vector<Field> fields_;
};

/// The entries of one parameter's state dict that `rule` keeps.
NamedTensors read_state(const detail::ErasedRule& rule, py::handle dict);

/// Makes `dict` hold `state`. Entries that are no rule's stay.
void write_state(const detail::ErasedRule& rule,
                 const detail::ParamState& state, const py::dict& dict);

}  // namespace costep::python
