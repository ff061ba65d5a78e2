#pragma once

#include "bindings/common.h"

namespace costep::python {

/// The Python half: the members of costep.rpc._glue.
struct Glue {
  py::object dumps;
  py::object dumps_plain;
  py::object loads;
  py::object describe;
  py::object rebuild;
  py::object rref_class;
  py::object wrap_reference;
};

inline const Glue& glue() {
  PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<Glue> storage;
  return storage
      .call_once_and_store_result([] {
        const auto module = py::module_::import("costep.rpc._glue");
        return Glue{module.attr("dumps"),         module.attr("dumps_plain"),
                    module.attr("loads"),         module.attr("describe"),
                    module.attr("rebuild"),       module.attr("RRef"),
                    module.attr("wrap_reference")};
      })
      .get_stored();
}

}  // namespace costep::python
