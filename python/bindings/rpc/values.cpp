#include "bindings/rpc/values.h"

#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <array>
#include <span>

#include "bindings/rpc/glue.h"
#include "costep/detail/rpc/reference.h"

namespace costep::python {
namespace {

using rpc::detail::Message;
using rpc::detail::Packer;
using rpc::detail::Reference;
using rpc::detail::Unpacker;
using rpc::detail::wire::Tag;

thread_local const Message* unpickling = nullptr;

const Message& message_being_unpickled() {
  if (unpickling == nullptr) {
    detail::refuse("this pickle can be read only as part of its RPC message");
  }
  return *unpickling;
}

py::object unpickle(const Message& message, std::string_view bytes) {
  const auto view = py::memoryview::from_memory(bytes);
  const Message* outer = std::exchange(unpickling, &message);
  PyObject* object = PyObject_CallOneArg(glue().loads.ptr(), view.ptr());
  unpickling = outer;
  if (object == nullptr) {
    throw py::error_already_set();
  }
  return py::reinterpret_steal<py::object>(object);
}

void pack_nested(Packer& out, py::handle object, uint32_t nesting) {
  if (nesting > rpc::detail::wire::kMaxNesting) {
    detail::refuse("cannot send: containers nest more than 64 deep");
  }
  if (object.is_none()) {
    out.none();
  } else if (py::isinstance<py::bool_>(object)) {
    out.boolean(object.cast<bool>());
  } else if (py::isinstance<py::int_>(object)) {
    const int64_t value = PyLong_AsLongLong(object.ptr());
    if (PyErr_Occurred() != nullptr) {
      throw py::error_already_set();
    }
    out.integer(value);
  } else if (py::isinstance<py::float_>(object)) {
    out.real(object.cast<double>());
  } else if (py::isinstance<py::bytes>(object)) {
    out.text(object.cast<std::string_view>(), Tag::kBytes);
  } else if (py::isinstance<py::str>(object)) {
    out.text(object.cast<std::string>());
  } else if (THPVariable_Check(object.ptr())) {
    out.tensor(THPVariable_Unpack(object.ptr()));
  } else if (py::isinstance(object, glue().rref_class)) {
    out.reference(object.attr("_reference").cast<std::shared_ptr<Reference>>());
  } else if (py::isinstance<py::dict>(object)) {
    out.open(Tag::kMap, py::len(object));
    for (const auto& [key, value] : object.cast<py::dict>()) {
      pack_nested(out, key, nesting + 1);
      pack_nested(out, value, nesting + 1);
    }
  } else if (const bool is_list = py::isinstance<py::list>(object);
             is_list || py::isinstance<py::tuple>(object)) {
    out.open(is_list ? Tag::kList : Tag::kTuple, py::len(object));
    for (const py::handle item : object) {
      pack_nested(out, item, nesting + 1);
    }
  } else {
    detail::refuse("C++ cannot receive a ", Py_TYPE(object.ptr())->tp_name,
                   "; it takes None, bool, int, float, str, bytes, tensors and "
                   "RRefs, and lists, tuples and dicts of those");
  }
}

/// Most calls are a function with a few tensors and numbers. Packing those
/// directly takes a fraction of the time of a pickler, and loses nothing.
class Shortcut {
 public:
  bool takes(py::handle object) {
    PyObject* raw = object.ptr();
    if (--budget_ < 0) {
      return false;
    }
    if (PyTuple_CheckExact(raw)) {
      return std::ranges::all_of(
          std::span(PySequence_Fast_ITEMS(raw), PyTuple_GET_SIZE(raw)),
          [&](PyObject* item) { return takes(item); });
    }
    if (PyLong_CheckExact(raw)) {
      int overflow = 0;
      PyLong_AsLongLongAndOverflow(raw, &overflow);
      return overflow == 0;
    }
    if (object.is_none() || PyBool_Check(raw) || PyFloat_CheckExact(raw) ||
        PyFunction_Check(raw) ||
        (PyUnicode_CheckExact(raw) && PyUnicode_IS_ASCII(raw))) {
      return true;
    }
    // Only a pickle would keep the identity of an object that comes twice.
    const py::handle type = py::type::handle_of(object);
    if (std::ranges::count(seen_, raw) > 0) {
      return false;
    }
    seen_.at(budget_) = raw;
    return type.is(glue().rref_class) ||
           (PyDict_CheckExact(raw) && py::len(object) == 0) ||
           (type.is(py::handle(THPVariableClass)) &&
            py::len(object.attr("__dict__")) == 0);
  }

  static void pack(Packer& out, py::handle object) {
    if (PyFunction_Check(object.ptr())) {
      out.text(glue().dumps_plain(object).cast<std::string_view>(),
               Tag::kPickle);
    } else if (PyTuple_CheckExact(object.ptr())) {
      out.open(Tag::kTuple, py::len(object));
      for (const py::handle item : py::reinterpret_borrow<py::tuple>(object)) {
        pack(out, item);
      }
    } else {
      pack_portable(out, object);
    }
  }

 private:
  static constexpr int kMostObjects = 24;

  int budget_ = kMostObjects;
  std::array<PyObject*, kMostObjects> seen_{};
};

class ObjectValue final : public rpc::detail::Value {
 public:
  explicit ObjectValue(py::object object)
      : type_name_(Py_TYPE(object.ptr())->tp_name),
        tensor_(THPVariable_Check(object.ptr())
                    ? THPVariable_Unpack(object.ptr())
                    : at::Tensor()),
        object_(share(std::move(object))) {}

  void* get(const std::type_info& type) override {
    return type == typeid(at::Tensor) && tensor_.defined() ? &tensor_ : nullptr;
  }

  void pack(Packer& out, bool for_python) const override {
    if (!for_python && tensor_.defined()) {
      out.tensor(tensor_);
      return;
    }
    const py::gil_scoped_acquire gil;
    for_python ? pack_for_python(out, *object_) : pack_portable(out, *object_);
  }

  std::string type_name() const override { return "Python " + type_name_; }

  const py::object& object() const { return *object_; }

 private:
  std::string type_name_;
  at::Tensor tensor_;
  std::shared_ptr<py::object> object_;
};

py::object wrap_tensor(const at::Tensor& tensor) {
  return py::reinterpret_steal<py::object>(THPVariable_Wrap(tensor));
}

}  // namespace

void pack_portable(Packer& out, py::handle object) {
  pack_nested(out, object, 0);
}

void pack_for_python(Packer& out, py::handle object) {
  if (Shortcut().takes(object)) {
    Shortcut::pack(out, object);
    return;
  }
  Message& message = out.message();
  TORCH_INTERNAL_ASSERT(message.tensors.empty() && message.references.empty());
  const py::tuple parts = glue().dumps(object);
  out.text(parts[0].cast<std::string_view>(), Tag::kPickle);
  for (const py::handle tensor : parts[1]) {
    message.tensors.push_back(THPVariable_Unpack(tensor.ptr()));
  }
  for (const py::handle reference : parts[2]) {
    message.references.push_back(reference.cast<std::shared_ptr<Reference>>());
  }
}

py::object unpack_object(Unpacker& in) {
  switch (const Tag tag = in.peek()) {
    case Tag::kNone:
      in.none();
      return py::none();
    case Tag::kBool:
      return py::bool_(in.boolean());
    case Tag::kInt:
      return py::int_(in.integer());
    case Tag::kFloat:
      return py::float_(in.real());
    case Tag::kString:
      return py::str(in.text());
    case Tag::kBytes:
      return py::bytes(in.text(tag));
    case Tag::kPickle:
      return unpickle(in.message(), in.text(tag));
    case Tag::kTensor:
      return wrap_tensor(in.tensor());
    case Tag::kReference:
      return glue().wrap_reference(in.reference());
    case Tag::kMap: {
      py::dict map;
      for (auto count = in.open(tag); count > 0; --count) {
        const py::object key = unpack_object(in);
        map[key] = unpack_object(in);
      }
      return map;
    }
    default: {
      py::list items;
      for (auto count = in.open(tag); count > 0; --count) {
        items.append(unpack_object(in));
      }
      return tag == Tag::kTuple ? py::tuple(items) : py::object(items);
    }
  }
}

py::object attached_tensor(size_t index) {
  return wrap_tensor(message_being_unpickled().tensors.at(index));
}

py::object attached_reference(size_t index) {
  return py::cast(message_being_unpickled().references.at(index));
}

std::shared_ptr<rpc::detail::Value> hold_object(py::object object) {
  return std::make_shared<ObjectValue>(std::move(object));
}

py::object object_of(rpc::detail::Value& value) {
  if (const auto* held = dynamic_cast<ObjectValue*>(&value)) {
    return held->object();
  }
  Message message;
  Packer out(message);
  value.pack(out, /*for_python=*/true);
  Unpacker in(message);
  return unpack_object(in);
}

}  // namespace costep::python
