#pragma once

// A *distributed* tensor is a subclass of which each rank holds some boxes, as
// with PyTorch's DTensor. Only the language that defines the class knows how.

#include <ATen/core/Tensor.h>

#include "costep/checkpoint/format/tree.h"

namespace costep::checkpoint::detail {

/// What one rank holds of a distributed tensor.
struct LocalPart {
  struct Cell {
    Box box;                            ///< in the whole tensor
    std::vector<std::int64_t> offsets;  ///< of that box in `tensor`
  };

  at::Tensor tensor;
  std::vector<Cell> cells;

  /// Names the ranks that hold one whole tensor between them, unless this one
  /// does alone.
  std::string owners;
};

struct DistributedTensors {
  /// Nothing for a subclass of another kind.
  std::optional<LocalPart> (*local_part)(const at::Tensor& tensor);

  /// A tensor that is divided as `model` is, with `local` as this rank's part.
  at::Tensor (*divided_like)(const at::Tensor& model, const at::Tensor& local);
};

/// Set once, by the Python package.
DistributedTensors& distributed_tensors();

/// Nothing unless `tensor` is distributed.
std::optional<LocalPart> local_part_of(const at::Tensor& tensor);

}  // namespace costep::checkpoint::detail
