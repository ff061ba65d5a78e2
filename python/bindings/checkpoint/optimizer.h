#pragma once

#include "bindings/common.h"
#include "costep/checkpoint/entry.h"
#include "costep/detail/checkpoint/remote.h"

namespace costep::python {

/// The change that a Python pair of functions, to apply and to undo, makes.
checkpoint::detail::Change to_change(py::handle pair);

/// The part for a costep.checkpoint._optimizers.Adapter.
checkpoint::detail::PartPtr adapter_part(py::object adapter);

}  // namespace costep::python
