#pragma once

#include <exception>

#include "bindings/common.h"

namespace costep::python {

/// Replaces the exception that is being handled, if it is one of costep's, with
/// its Python twin. PyTorch's backward() passes that on as it is, whereas it
/// would turn the C++ one into a RuntimeError. It needs no GIL.
inline void raise_in_python() {
  const auto translate = [error = std::current_exception()] {
    const py::gil_scoped_acquire gil;
    py::cpp_function([error] { std::rethrow_exception(error); })();
  };
  try {
    throw;
  } catch (const UsageError&) {
    translate();
  } catch (const CommError&) {
    translate();
  }
}

}  // namespace costep::python
