#pragma once

// What every extension module shares.

#include <Python.h>

#include <pybind11/pybind11.h>

#include <memory>
#include <utility>

#include "costep/error.h"

namespace costep::python {

namespace py = pybind11;

/// Makes every module, PyTorch's too, raise costep's C++ exceptions as their
/// Python twins.
inline void translate_errors() {
  py::register_exception_translator([](std::exception_ptr error) {
    const auto raise = [](const char* type, const std::exception& caught) {
      py::set_error(py::module_::import("costep._errors").attr(type),
                    caught.what());
    };
    try {
      std::rethrow_exception(std::move(error));
    } catch (const UsageError& caught) {
      raise("UsageError", caught);
    } catch (const CommError& caught) {
      raise("CommError", caught);
    } catch (const Error& caught) {
      if (typeid(caught) != typeid(Error)) {
        throw;  // for the module that knows its class
      }
      raise("Error", caught);
    }
  });
}

/// An interrupt hook that raises what Python's signal handlers raise. Call it
/// with the GIL; the hook needs none, and acts only on Python's main thread.
inline auto signal_check() {
  const auto main = py::module_::import("threading")
                        .attr("main_thread")()
                        .attr("ident")
                        .cast<unsigned long>();
  return [main] {
    if (PyThread_get_thread_ident() == main) {
      const py::gil_scoped_acquire gil;
      if (PyErr_CheckSignals() != 0) {
        throw py::error_already_set();
      }
    }
  };
}

/// Holds a Python object so that any thread can copy and drop the holder
/// without the GIL.
template <class Object>
std::shared_ptr<Object> share(Object object) {
  return {new Object(std::move(object)), [](Object* held) {
            if (Py_IsInitialized() != 0) {
              const py::gil_scoped_acquire gil;
              delete held;
            }
          }};
}

}  // namespace costep::python
