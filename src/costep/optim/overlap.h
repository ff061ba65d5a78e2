#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <utility>

namespace costep::detail {

/// The numbers of two tensors whose ranges of memory overlap, if there are any.
std::optional<std::pair<std::size_t, std::size_t>> find_overlap(
    at::TensorList tensors);

/// Refuses such parameters, since two ranks would update that memory.
void refuse_overlaps(at::TensorList params);

}  // namespace costep::detail
