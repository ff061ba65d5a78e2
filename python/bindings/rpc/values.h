#pragma once

// Python objects in messages. Every function here needs the GIL.

#include "bindings/common.h"
#include "costep/detail/rpc/value.h"

namespace costep::python {

/// Appends `object` in the types that C++ can read too.
void pack_portable(rpc::detail::Packer& out, py::handle object);

/// Appends any picklable `object`, with its tensors and references beside it.
/// They must be the first in the message.
void pack_for_python(rpc::detail::Packer& out, py::handle object);

/// Reads a value that either of those, or C++, has packed.
py::object unpack_object(rpc::detail::Unpacker& in);

/// The tensor or reference at `index` in the message that this thread is
/// unpickling.
py::object attached_tensor(size_t index);
py::object attached_reference(size_t index);

/// A value that any thread may drop. C++ can read it if it is a tensor.
std::shared_ptr<rpc::detail::Value> hold_object(py::object object);

/// The object that `value` holds, or a conversion of its C++ object.
py::object object_of(rpc::detail::Value& value);

}  // namespace costep::python
