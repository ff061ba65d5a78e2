#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <set>

#include "costep/checkpoint/value.h"
#include "costep/detail/checkpoint/models.h"

namespace at {
struct Generator;
}

namespace torch::optim {
class LRScheduler;
class Optimizer;
class ReduceLROnPlateauScheduler;
}  // namespace torch::optim

namespace costep {
class LrScheduler;
class Optimizer;
}  // namespace costep

namespace costep::checkpoint {

namespace detail {
class Part;
using PartPtr = std::shared_ptr<Part>;

template <class T>
PartPtr part_of(T&& object);
}  // namespace detail

/// A name, and an object that save() reads and load() writes. The object must
/// outlive the entry. It may be:
///
/// - a module, its holder, a torch::jit::Module, or a DistributedDataParallel;
/// - a std::vector of tensors, which is filled in place if any of them is a
///   parameter, and is otherwise replaced;
/// - an Optimizer in any placement, or one of LibTorch's;
/// - an LrScheduler, or one of LibTorch's schedulers;
/// - a DistributedOptimizer, a RemoteModule, or an RRef to a tensor;
/// - an at::Generator, or a tensor, which is filled in place if it is defined;
/// - a Value, or a variable of a type that one can be made from;
/// - an object that is Stateful, or has `State checkpoint_entries()`;
/// - a State, or the result of per_rank().
///
/// An entry refers to a variable, so each save and load sees what was last
/// assigned to it. A constant, a temporary or a State is copied instead, and
/// the copy of a tensor or a module shares its memory.
struct Entry {
  template <class T>
  Entry(std::string key, T&& object)
      : name(std::move(key)), part(detail::part_of(std::forward<T>(object))) {}

  std::string name;
  detail::PartPtr part;
};

/// All that a job saves, under distinct names.
using State = std::vector<Entry>;

namespace detail {

/// A model's parameters, buffers and whatever else, by their names.
struct ModelState {
  Value::Dict items;
  std::set<std::string> buffers;
};

using Setter = std::function<void(const Value&)>;

/// If `may_wrap`, the entry without a name is stored at the dict's own level.
PartPtr dict_part(const State& entries, bool may_wrap = false);
PartPtr list_part(std::vector<PartPtr> parts);
PartPtr per_rank_part(PartPtr part, OnResize policy);

/// Calls `make` anew for each save and load.
PartPtr late_part(std::function<PartPtr()> make);

/// Marks `part` as the state of a random number generator.
PartPtr random_part(PartPtr part);

/// Without `set` it cannot be loaded. An object with `is_stateful` is given an
/// empty dict where it has to start afresh.
///
/// `layouts` stands in for `get` in saying how to divide what is loaded.
PartPtr value_part(std::function<Value()> get, Setter set,
                   bool is_stateful = false,
                   std::function<Value()> layouts = {});

/// Without `set`, the tensors of `get` are filled in place.
PartPtr model_part(std::function<ModelState()> get, Setter set = {});

/// A model that is stored as a list.
PartPtr parameters_part(const std::vector<at::Tensor>& params);

PartPtr tensor_part(const at::Tensor& tensor);
PartPtr generator_part(const at::Generator& generator);
PartPtr optimizer_part(const Optimizer& optimizer);
PartPtr scheduler_part(LrScheduler& scheduler);
PartPtr scheduler_part(torch::optim::LRScheduler& scheduler);
PartPtr scheduler_part(torch::optim::ReduceLROnPlateauScheduler& scheduler);

/// With `all`, the optimizer has this rank's share of those parameters.
PartPtr libtorch_part(torch::optim::Optimizer& optimizer,
                      const std::optional<std::vector<at::Tensor>>& all = {});

template <costep::detail::AnyModel Model>
PartPtr module_part(const Model& model) {
  if constexpr (costep::detail::TensorVector<Model>) {
    return parameters_part(model);
  } else {
    return model_part([model] {
      ModelState state;
      for (auto& [name, param] : costep::detail::named_parameters_of(model)) {
        state.items.emplace_back(name, param);
      }
      for (auto& [name, buffer] : costep::detail::named_buffers_of(model)) {
        state.items.emplace_back(name, buffer);
        state.buffers.insert(name);
      }
      return state;
    });
  }
}

inline bool is_parameter(const at::Tensor& tensor) {
  return tensor.defined() && tensor.requires_grad() && tensor.is_leaf();
}

template <class T>
PartPtr variable_part(T& variable) {
  return value_part(
      [&variable] { return Value(variable); },
      [&variable](const Value& saved) { variable = saved.as<T>(); });
}

/// The part for what `object` holds now.
template <class T>
PartPtr present_part(T&& object) {
  using Plain = std::remove_cvref_t<T>;
  constexpr bool kIsNamed = std::is_lvalue_reference_v<T>;
  constexpr bool kIsVariable = std::same_as<T, Plain&>;
  if constexpr (std::same_as<Plain, PartPtr>) {
    return object;
  } else if constexpr (std::same_as<Plain, State>) {
    return dict_part(object);
  } else if constexpr (requires { object.checkpoint_entries(); }) {
    static_assert(kIsNamed, "a temporary would not outlive its entry");
    return dict_part(object.checkpoint_entries(), /*may_wrap=*/true);
  } else if constexpr (requires { checkpoint_part(object); }) {
    // Found beside the object's class, and refuses a temporary that it needs.
    return checkpoint_part(std::forward<T>(object));
  } else if constexpr (std::convertible_to<Plain*, const Optimizer*>) {
    return optimizer_part(object);
  } else if constexpr (requires { libtorch_part(object); }) {
    static_assert(kIsNamed, "a temporary would not outlive its entry");
    return libtorch_part(object);
  } else if constexpr (requires {
                         libtorch_part(object.optim(), object.parameters());
                       }) {
    static_assert(kIsNamed, "a temporary would not outlive its entry");
    return libtorch_part(object.optim(), object.parameters());
  } else if constexpr (kIsNamed && requires { scheduler_part(object); }) {
    return scheduler_part(object);
  } else if constexpr (std::same_as<Plain, at::Generator>) {
    return generator_part(object);
  } else if constexpr (kIsNamed && Stateful<std::remove_reference_t<T>>) {
    return value_part(
        [&object] { return Value(object.state_dict()); },
        [&object](const Value& saved) { object.load_state_dict(saved); },
        /*is_stateful=*/true);
  } else if constexpr (costep::detail::NativeModule<Plain> ||
                       costep::detail::ScriptModule<Plain>) {
    return module_part(object);
  } else if constexpr (kIsNamed && requires { object.named_buffers(); }) {
    return module_part(&object);
  } else if constexpr (requires { module_part(object.module()); }) {
    return module_part(object.module());
  } else if constexpr (std::same_as<Plain, at::Tensor>) {
    if constexpr (kIsVariable) {
      if (!object.defined()) {
        return variable_part(object);
      }
    }
    return tensor_part(object);
  } else if constexpr (requires { checkpoint_part(*object.begin()); }) {
    std::vector<PartPtr> parts;
    parts.reserve(object.size());
    for (auto& item : object) {
      parts.push_back(checkpoint_part(item));
    }
    return list_part(std::move(parts));
  } else {
    static_assert(std::convertible_to<T, Value>,
                  "a checkpoint cannot hold this type, or not as a temporary; "
                  "see Entry, or give it state_dict() and load_state_dict()");
    if constexpr (costep::detail::TensorVector<Plain>) {
      if (std::ranges::any_of(object, is_parameter)) {
        return parameters_part(object);
      }
    }
    if constexpr (kIsVariable) {
      return variable_part(object);
    } else {
      return value_part([value = Value(object)] { return value; }, {});
    }
  }
}

template <class T>
PartPtr part_of(T&& object) {
  using Plain = std::remove_cvref_t<T>;
  if constexpr (!std::same_as<T, Plain&> || std::same_as<Plain, PartPtr> ||
                std::same_as<Plain, State>) {
    return present_part(std::forward<T>(object));
  } else {
    if constexpr (std::same_as<Plain, at::Tensor>) {
      if (!object.defined()) {
        return variable_part(object);  // takes any tensor, in every load
      }
    }
    return late_part([&object] { return present_part(object); });
  }
}

}  // namespace detail

/// An entry's object, with what becomes of it if it differs between the ranks
/// and the job resumes on another number of them. A model's parameters follow
/// the optimizer that trains them.
template <class T>
detail::PartPtr per_rank(T&& object, OnResize on_resize) {
  return detail::per_rank_part(detail::part_of(std::forward<T>(object)),
                               on_resize);
}

}  // namespace costep::checkpoint
