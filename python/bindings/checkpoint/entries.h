#pragma once

#include <pybind11/stl.h>

#include "bindings/checkpoint/gil.h"
#include "costep/checkpoint/entry.h"

namespace costep::python {

/// A PartPtr for Python, which has no use for the class behind it.
struct PartHandle {
  checkpoint::detail::PartPtr part;
};

using Entries = std::vector<std::pair<std::string, PartHandle>>;

inline checkpoint::State state_of(const Entries& entries) {
  checkpoint::State state;
  for (const auto& [name, handle] : entries) {
    state.emplace_back(name, handle.part);
  }
  return state;
}

/// `make_entries`, for any thread.
inline std::function<checkpoint::State()> state_maker(py::object make_entries) {
  return with_gil(std::move(make_entries), [](py::handle function) {
    return state_of(function().cast<Entries>());
  });
}

/// Adds what costep.elastic needs.
void bind_elastic(py::module_& module);

}  // namespace costep::python
