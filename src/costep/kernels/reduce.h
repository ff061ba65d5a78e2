#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <string_view>

#include "costep/detail/kernels/isa.h"
#include "costep/detail/kernels/span.h"

namespace costep::kernels {

/// How two values combine.
enum class Combine : std::uint8_t {
  kSum,
  kProduct,
  kMin,
  kMax,
  kAnd,
  kOr,
  kXor
};

/// A reduction: values are combined in order, then a sum is divided.
struct Reduction {
  Combine combine = Combine::kSum;
  std::int32_t divisor = 1;

  bool operator==(const Reduction&) const = default;
};

/// Whether `combine` means something for `dtype`.
bool can_reduce(Combine combine, c10::ScalarType dtype);

/// Reduces `size` elements of the buffers at the addresses `sources` into each
/// of `targets`, which may be among the sources. Floating types narrower than
/// float32 are reduced in float32 and rounded once.
void reduce(Isa isa, Reduction reduction, c10::ScalarType dtype,
            std::span<const std::intptr_t> sources,
            std::span<const std::intptr_t> targets, std::int64_t size);

}  // namespace costep::kernels
