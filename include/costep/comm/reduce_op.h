#pragma once

#include <cstdint>

namespace costep {

/// How a reduction combines the ranks' values: `ReduceOp::kAvg`, or
/// `ReduceOp::premul_sum(0.25)`.
struct ReduceOp {
  enum Kind : std::uint8_t {
    kSum,
    kAvg,
    kProduct,
    kMin,
    kMax,
    kBand,
    kBor,
    kBxor,
    kPremulSum
  };

  Kind kind;
  double factor = 1;

  // NOLINTNEXTLINE(*-explicit-*): a kind is an operation.
  ReduceOp(Kind which = kSum) : kind(which) {}

  /// The sum after each rank multiplies its values by its own `factor`.
  static ReduceOp premul_sum(double factor) {
    ReduceOp op(kPremulSum);
    op.factor = factor;
    return op;
  }

  bool operator==(const ReduceOp&) const = default;
};

}  // namespace costep
