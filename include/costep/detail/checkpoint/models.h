#pragma once

// Reads the three kinds of model alike: a torch::nn module behind a pointer or
// a holder, a torch::jit::Module, and a list of tensors.

#include <ATen/core/Tensor.h>

#include <string>
#include <utility>
#include <vector>

namespace costep::detail {

template <class T>
concept NativeModule = requires(T module) { module->named_parameters(); };

template <class T>
concept ScriptModule = requires(T module) { module._ivalue(); };

template <class T>
concept TensorVector = std::same_as<T, std::vector<at::Tensor>>;

template <class T>
concept AnyModel = NativeModule<T> || ScriptModule<T> || TensorVector<T>;

using NamedList = std::vector<std::pair<std::string, at::Tensor>>;

/// The object with the model's methods.
template <AnyModel Model>
auto& object_of(Model& model) {
  if constexpr (NativeModule<Model>) {
    return *model;
  } else {
    return model;
  }
}

NamedList listed_slots(const auto& slots) {
  NamedList list;
  for (const auto& slot : slots) {
    list.emplace_back(slot.name, slot.value);
  }
  return list;
}

/// The tensors of a list are named by their positions.
template <AnyModel Model>
NamedList named_parameters_of(const Model& model) {
  if constexpr (NativeModule<Model>) {
    return model->named_parameters().pairs();
  } else if constexpr (ScriptModule<Model>) {
    return listed_slots(model.named_parameters());
  } else {
    NamedList list;
    for (const at::Tensor& tensor : model) {
      list.emplace_back(std::to_string(list.size()), tensor);
    }
    return list;
  }
}

template <AnyModel Model>
NamedList named_buffers_of(const Model& model) {
  if constexpr (NativeModule<Model>) {
    return model->named_buffers().pairs();
  } else if constexpr (ScriptModule<Model>) {
    return listed_slots(model.named_buffers());
  } else {
    return {};
  }
}

inline std::vector<at::Tensor> tensors_in(const NamedList& list) {
  std::vector<at::Tensor> tensors;
  tensors.reserve(list.size());
  for (const auto& [name, tensor] : list) {
    tensors.push_back(tensor);
  }
  return tensors;
}

}  // namespace costep::detail
