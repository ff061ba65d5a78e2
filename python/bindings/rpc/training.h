#pragma once

#include "bindings/common.h"
#include "costep/rpc/functions.h"

namespace costep::python {

/// Adds distributed autograd and the distributed optimizer to `module`.
void bind_training(py::module_& module);

/// Lets a worker own optimizers of any Python class.
void add_python_optimizers(rpc::Functions& functions);

}  // namespace costep::python
