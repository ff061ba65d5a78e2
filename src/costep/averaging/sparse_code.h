#pragma once

#include <ATen/core/Tensor.h>

namespace costep::detail {

/// Keeps the `kept` largest values of each chunk, as in SparseLoCo (A. Sarfi
/// and others, arXiv 2508.15706). A chunk becomes a row of bytes of fixed
/// length:
///
/// - two *levels* in bfloat16: the mean size of the smaller values, and of the
///   larger ones;
/// - for each value, its sign, its level, and the low bits of its position;
/// - marks: value i, whose position has the high bits h, sets mark i + h.
///
/// The positions so take about 2 + log2(kChunk / kept) bits each (P. Elias and
/// R. Fano), half a bit more than the least possible.
class SparseCode {
 public:
  static constexpr std::int64_t kChunk = 4096;

  explicit SparseCode(double density);

  /// `chunks` has a row of kChunk real numbers for each.
  at::Tensor encode(const at::Tensor& chunks) const;

  /// Adds the values in `encoded`, times `factor`, to `chunks`.
  void add_to(const at::Tensor& chunks, const at::Tensor& encoded,
              double factor) const;

 private:
  std::int64_t kept_;
  std::int64_t low_bits_;
  std::int64_t marks_;  // the length of the high bits
};

}  // namespace costep::detail
