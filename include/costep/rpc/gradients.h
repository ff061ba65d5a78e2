#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <unordered_map>

namespace costep::rpc::detail {

/// Hashes and compares tensors by identity.
struct ByIdentity {
  size_t operator()(const at::Tensor& tensor) const {
    return std::hash<const void*>()(tensor.unsafeGetTensorImpl());
  }
  bool operator()(const at::Tensor& a, const at::Tensor& b) const {
    return a.is_same(b);
  }
};

}  // namespace costep::rpc::detail

namespace costep::autograd {

/// The gradient of each leaf.
using Gradients =
    std::unordered_map<at::Tensor, at::Tensor, rpc::detail::ByIdentity,
                       rpc::detail::ByIdentity>;

}  // namespace costep::autograd
