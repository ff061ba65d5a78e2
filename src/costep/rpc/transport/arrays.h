#pragma once

// Tensors of any layout, as the dense arrays that travel.

#include <ATen/core/Tensor.h>

#include <vector>

#include "costep/rpc/transport/transport.h"

namespace costep::rpc::detail {

/// A tensor whose elements fill one range of memory, and its role in the wire
/// format's sense.
struct Part {
  at::Tensor tensor;
  uint8_t role = 0;
};

/// The parts of `tensors`. They alias what is already dense; of any other view
/// only the elements are copied. Throws a UsageError for what cannot travel.
std::vector<Part> split(const std::vector<at::Tensor>& tensors);

/// The inverse of `split`. The tensors are leaves.
std::vector<at::Tensor> join(std::vector<Part> parts);

/// The places of a packet's tensors, as the part that follows theirs.
Part part_for(const std::vector<Place>& places);

/// The inverse: removes that part, if it is there.
std::vector<Place> take_places(std::vector<Part>& parts);

wire::Array describe(const Part& part);

/// A tensor over `storage`, which has its bytes.
at::Tensor materialise(const wire::Array& array, c10::Storage storage);

}  // namespace costep::rpc::detail
