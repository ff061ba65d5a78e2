#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <vector>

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

/// Up to this many equal values, a plain sum and a division give that value.
inline constexpr int kMostExactTerms = 2;

/// A reduction: values are combined in order.
struct Reduction {
  Combine combine = Combine::kSum;

  /// Makes a sum a mean. That of equal values is exactly that value.
  bool is_mean = false;

  /// For a mean, each source's share, unless all have the same.
  std::vector<double> shares = {};
};

/// Whether `combine` means something for `dtype`.
bool can_reduce(Combine combine, c10::ScalarType dtype);

/// Reduces `size` elements of the buffers at the addresses `sources` into each
/// of `targets`, which may be among the sources. Floating types narrower than
/// float32 are reduced in float32 and rounded once.
void reduce(Isa isa, const Reduction& reduction, c10::ScalarType dtype,
            std::span<const std::intptr_t> sources,
            std::span<const std::intptr_t> targets, std::int64_t size);

}  // namespace costep::kernels
