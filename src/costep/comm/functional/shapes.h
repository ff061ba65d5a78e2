#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "costep/comm/group.h"

namespace costep::detail {

/// What the ranks are about to send to this one.
struct Shapes {
  std::vector<at::DimVector> of_rank;
  at::ScalarType dtype = at::kFloat;
  c10::DeviceType device = at::kCPU;
  bool tracked = false;  ///< some rank's tensors need a gradient

  std::vector<std::int64_t> counts() const;

  /// The ranks' tensors, from their elements in a row.
  std::vector<at::Tensor> cut(const at::Tensor& flat) const;
};

/// Tells rank r the shape of xs[r]. An undefined tensor counts as empty. The
/// others must have one dtype on all ranks.
Shapes exchange_shapes(at::TensorList xs, const Group& group);

/// The elements of a tensor for each rank, in a row.
at::Tensor join_flat(const char* op, at::TensorList xs, const Group& group);

/// Fails the group for a disagreement that perhaps only this rank can see.
[[noreturn]] void disagree(const Group& group, const std::string& how);

}  // namespace costep::detail
