#pragma once

// The steps that every averager takes.

#include "costep/averaging/average.h"

namespace costep::detail {

/// In the name of each of an optimizer's moments: "exp_avg of parameter 3".
inline constexpr const char* kOfParameter = " of parameter ";

/// `params`, with the frozen and the repeated ones made undefined.
std::vector<at::Tensor> trainable(at::TensorList params);

/// The indices of the defined `tensors`, in batches of one dtype and device.
/// Only a batch of one tensor exceeds `bytes`.
std::vector<std::vector<std::size_t>> batches_of(at::TensorList tensors,
                                                 std::int64_t bytes);

/// Refuses, on every rank, unless all give the same `occasion` and have like
/// tensors at the same indices.
void require_same_tensors(const Group& group, const std::string& occasion,
                          at::TensorList tensors);

/// Averages the defined `tensors` and the `extras`, after that check.
void average_together(const Group& group, const std::string& occasion,
                      at::TensorList tensors, const ExtraTensors& extras);

}  // namespace costep::detail
