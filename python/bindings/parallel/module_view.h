#pragma once

// Follows the dicts of a torch.nn.Module without running Python. All of it
// needs the GIL.

#include <torch/csrc/autograd/python_variable.h>

#include <map>
#include <set>
#include <vector>

#include "bindings/snapshot.h"

namespace costep::python {

/// Tells whether any value has entered or left some dicts.
class Structure {
 public:
  explicit Structure(std::vector<py::dict> dicts)
      : values_{std::move(dicts)}, seen_(snapshot_of(values_)) {}

  bool has_changed() const { return !is_unchanged(seen_, values_); }

 private:
  struct Values {
    std::vector<py::dict> dicts;

    void operator()(const auto& visit) const {
      for (const py::dict& dict : dicts) {
        for (const auto& item : dict) {
          visit(item.second.ptr());
        }
      }
    }
  };

  Values values_;
  Snapshot seen_;
};

/// Where a model keeps its buffers, which its forward may add or replace.
class BufferSlots {
 public:
  /// Each module's name with a dot, and its dict of buffers.
  using Dicts = std::vector<std::pair<std::string, py::dict>>;
  using Named = std::vector<std::pair<std::string, at::Tensor>>;

  void follow(Dicts dicts, std::set<std::string> ignored) {
    dicts_ = std::move(dicts);
    ignored_ = std::move(ignored);
    for_each([&](const std::string& name, const py::dict&, py::handle,
                 py::handle buffer) {
      seen_.try_emplace(name, py::reinterpret_borrow<py::object>(buffer));
    });
  }

  /// The buffers, for overwriting. A copy takes the place of one that a graph
  /// still holds, and of a new one, which may be an input or an output too.
  Named tensors() {
    Named found;
    std::map<PyObject*, std::pair<py::object, py::object>> copies;  // of ties
    for_each([&](const std::string& name, const py::dict& dict, py::handle key,
                 py::handle buffer) {
      py::object& seen = seen_[name];
      const at::Tensor& tensor = THPVariable_Unpack(buffer.ptr());
      if (!seen.is(buffer) || tensor.use_count() > 1) {
        auto& [old, copy] = copies[buffer.ptr()];
        old = py::reinterpret_borrow<py::object>(buffer);
        copy = copy ? copy : buffer.attr("detach")().attr("clone")();
        dict[key] = seen = copy;
      }
    });
    for_each([&](const std::string& name, const py::dict&, py::handle,
                 py::handle buffer) {
      found.emplace_back(name, THPVariable_Unpack(buffer.ptr()));
    });
    return found;
  }

 private:
  void for_each(const auto& visit) const {
    for (const auto& [prefix, dict] : dicts_) {
      for (const auto& [key, buffer] : dict) {
        const std::string name = prefix + key.template cast<std::string>();
        if (THPVariable_Check(buffer.ptr()) && !ignored_.contains(name)) {
          visit(name, dict, key, buffer);
        }
      }
    }
  }

  Dicts dicts_;
  std::set<std::string> ignored_;
  std::map<std::string, py::object> seen_;
};

}  // namespace costep::python
