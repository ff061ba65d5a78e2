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
      slots_.try_emplace(name, Slot{py::reinterpret_borrow<py::object>(buffer),
                                    holders_of(buffer)});
    });
  }

  /// Counts who holds each buffer before a graph does.
  void before_forward() {
    for (auto& [name, slot] : slots_) {
      if (!std::exchange(slot.in_use, true)) {
        slot.holders = holders_of(slot.buffer);
      }
    }
  }

  /// The buffers, for overwriting. A copy takes the place of a new one, which
  /// may be an input or an output too. One that a graph still needs must wait
  /// for a later pass, so a spare copy is returned for it.
  Named tensors() {
    Named found;
    std::map<PyObject*, std::pair<py::object, py::object>> copies;  // of ties
    for_each([&](const std::string& name, const py::dict&, py::handle,
                 py::handle buffer) {
      Slot& slot = slots_[name];
      const bool is_new = !slot.buffer.is(buffer);
      // A normalisation's graph saves its statistics, and does not use them.
      slot.in_use &= !is_new && holders_of(buffer) > slot.holders &&
                     !name.ends_with("running_mean") &&
                     !name.ends_with("running_var");
      if (is_new || slot.in_use) {
        auto& [old, copy] = copies[buffer.ptr()];
        old = py::reinterpret_borrow<py::object>(buffer);
        copy = copy ? copy : buffer.attr("detach")().attr("clone")();
      }
    });
    for_each([&](const std::string& name, const py::dict& dict, py::handle key,
                 py::handle buffer) {
      const auto copy = copies.find(buffer.ptr());
      const py::handle target =
          copy != copies.end() ? copy->second.second : buffer;
      if (Slot& slot = slots_[name]; !slot.buffer.is(buffer)) {
        slot = {py::reinterpret_borrow<py::object>(target)};
        dict[key] = target;
      }
      found.emplace_back(name, THPVariable_Unpack(target.ptr()));
    });
    return found;
  }

 private:
  struct Slot {
    py::object buffer;
    std::size_t holders = 1;  ///< besides graphs
    bool in_use = false;      ///< whether a graph may hold it
  };

  static std::size_t holders_of(py::handle buffer) {
    return THPVariable_Unpack(buffer.ptr()).use_count();
  }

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
  std::map<std::string, Slot> slots_;
};

}  // namespace costep::python
