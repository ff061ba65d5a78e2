#include "costep/averaging/sparse_code.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>

#include <bit>
#include <cmath>

namespace costep::detail {
namespace {

constexpr std::int64_t kLevelBytes = 2 * sizeof(at::BFloat16);

/// Each integer of a row as `width` bits, the lowest first.
at::Tensor to_bits(const at::Tensor& numbers, std::int64_t width) {
  return numbers.unsqueeze(2)
      .bitwise_right_shift(at::arange(width, numbers.options()))
      .bitwise_and_(1)
      .to(at::kByte)
      .flatten(1);
}

at::Tensor from_bits(const at::Tensor& bits, std::int64_t width,
                     at::ScalarType dtype) {
  return bits.to(dtype)
      .unflatten(1, {-1, width})
      .bitwise_left_shift(at::arange(width, bits.options().dtype(dtype)))
      .sum(2, /*keepdim=*/false, dtype);
}

}  // namespace

SparseCode::SparseCode(double density)
    : kept_(std::max<std::int64_t>(std::llround(density * kChunk), 1)),
      low_bits_(std::bit_width(static_cast<std::uint64_t>(kChunk / kept_)) - 1),
      marks_(kept_ + (kChunk >> low_bits_)) {}

at::Tensor SparseCode::encode(const at::Tensor& chunks) const {
  // A NaN counts as the largest, and so reaches every rank through the levels.
  const at::Tensor places = std::get<0>(
      std::get<1>(chunks.abs().topk(kept_, 1, true, /*sorted=*/false)).sort(1));
  const at::Tensor values = chunks.gather(1, places);
  const at::Tensor sizes = values.abs();
  // Where too few values have changed, the smaller level is for the zeros.
  const at::Tensor is_large =
      sizes.gt(sizes.mean(1, /*keepdim=*/true).mul_(sizes.amin(1, true).ne(0)));
  const auto level = [&](const at::Tensor& members) {
    return sizes.mul(members).sum(1, true).div_(
        members.sum(1, true).clamp_min_(1));
  };
  const at::Tensor levels =
      at::cat({level(is_large.logical_not()), level(is_large)}, 1);

  const at::Tensor fields = places.mul(4).add_(is_large, 2).add_(values.lt(0));
  const at::Tensor marks =
      chunks.new_zeros({chunks.size(0), marks_}, at::kByte)
          .scatter_(1,
                    places.bitwise_right_shift(low_bits_).add_(
                        at::arange(kept_, places.options())),
                    1);
  const at::Tensor bits = at::cat({to_bits(fields, low_bits_ + 2), marks}, 1);
  return at::cat({levels.to(at::kBFloat16).view(at::kByte),
                  from_bits(at::constant_pad_nd(bits, {0, -bits.size(1) & 7}),
                            8, at::kByte)},
                 1);
}

void SparseCode::add_to(const at::Tensor& chunks, const at::Tensor& encoded,
                        double factor) const {
  const at::Tensor levels = encoded.slice(1, 0, kLevelBytes)
                                .clone(at::MemoryFormat::Contiguous)
                                .view(at::kBFloat16)
                                .to(chunks.scalar_type())
                                .mul_(factor);
  const at::Tensor bits = to_bits(encoded.slice(1, kLevelBytes), 8);
  const std::int64_t field_bits = kept_ * (low_bits_ + 2);
  const at::Tensor fields =
      from_bits(bits.narrow(1, 0, field_bits), low_bits_ + 2, at::kLong);
  const at::Tensor places = bits.narrow(1, field_bits, marks_)
                                .nonzero()
                                .select(1, 1)
                                .reshape({-1, kept_})
                                .sub(at::arange(kept_, fields.options()))
                                .bitwise_left_shift_(low_bits_)
                                .add_(fields.bitwise_right_shift(2));
  // A value's two bits count through: small, -small, large, -large.
  const at::Tensor table =
      at::cat({levels.unsqueeze(2), levels.neg().unsqueeze(2)}, 2).flatten(1);
  chunks.scatter_add_(1, places, table.gather(1, fields.bitwise_and(3)));
}

}  // namespace costep::detail
