#include "costep/optim/whole/newton_schulz.h"

#include <ATen/Context.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/baddbmm.h>

#include <cmath>

namespace costep::detail {
namespace {

/// Fewer rows than this multiply slowly.
constexpr std::int64_t kBand = 128;

/// Multiplies bands of rows from the diagonal on, and mirrors them.
void multiply_in_bands(const at::Tensor& result, const at::Tensor& a,
                       const at::Tensor& b, const at::Tensor& base, double keep,
                       double gain) {
  const std::int64_t side = a.size(0);
  const std::int64_t bands = side / kBand;
  const std::int64_t height = (side + 16 * bands - 1) / (16 * bands) * 16;
  for (std::int64_t top = 0; top < side; top += height) {
    const std::int64_t bottom = std::min(top + height, side);
    const auto band_of = [&](const at::Tensor& whole) {
      return whole.slice(0, top, bottom).slice(1, top);
    };
    at::Tensor band = band_of(result);
    at::addmm_out(band, band_of(base), a.slice(0, top, bottom), b.slice(1, top),
                  keep, gain);
    band_of(result.t())
        .slice(1, bottom - top)
        .copy_(band.slice(1, bottom - top));
  }
}

/// keep * base + gain * a b, for stacks whose result is symmetric. Without a
/// `base` it is gain * a b.
at::Tensor symmetric_product(const at::Tensor& a, const at::Tensor& b,
                             const at::Tensor& base = {}, double keep = 0,
                             double gain = 1) {
  at::Tensor result = a.new_empty({a.size(0), a.size(1), a.size(1)});
  const at::Tensor& kept = base.defined() ? base : result;
  if (!a.is_cpu() || a.size(1) < 2 * kBand) {  // a GPU wants all rows at once
    return at::baddbmm_out(result, kept, a, b, keep, gain);
  }
  // One matrix at a time: in bfloat16, ATen would copy the bands of a stack.
  for (std::int64_t i = 0; i < a.size(0); ++i) {
    multiply_in_bands(result[i], a[i], b[i], kept[i], keep, gain);
  }
  return result;
}

}  // namespace

at::ScalarType fastest_dtype(c10::Device device) {
  bool has_bfloat16 = !device.is_cpu();
#ifdef __x86_64__
  has_bfloat16 |= __builtin_cpu_supports("avx512bf16") && at::hasMKLDNN() &&
                  at::globalContext().userEnabledMkldnn();
#endif
  return has_bfloat16 ? at::kBFloat16 : at::kFloat;
}

std::int64_t NewtonSchulz::longest_run(std::int64_t rows, std::int64_t columns,
                                       at::ScalarType dtype) const {
  // Each step of a run multiplies the rounding errors of R by up to a^2. In
  // bfloat16 a second step already doubles the error of the result.
  if (dtype == at::kBFloat16 ||
      4 * std::max(rows, columns) < 5 * std::min(rows, columns)) {
    return 1;  // which near a square is also cheaper
  }
  constexpr double kMostGrowth = 500;
  const double each = std::max(std::abs(coefficients[0]), 2.0);
  return std::max<std::int64_t>(
      static_cast<std::int64_t>(std::log(kMostGrowth) / std::log(each)), 1);
}

at::Tensor NewtonSchulz::operator()(at::Tensor x) const {
  const auto [a, b, c] = coefficients;
  const bool is_tall = x.size(1) > x.size(2);
  const std::int64_t longest =
      longest_run(x.size(1), x.size(2), x.scalar_type());
  for (std::int64_t left = steps; left > 0; left -= longest) {
    at::Tensor gram =
        is_tall ? symmetric_product(x.mT(), x) : symmetric_product(x, x.mT());
    // A multiple of the identity is kept apart, where rounding cannot harm it:
    // a step's polynomial is a + `terms`, and Q is `diagonal` + `rest`.
    at::Tensor terms = symmetric_product(gram, gram, gram, b, c);
    at::Tensor rest = terms;
    double diagonal = a;
    for (std::int64_t step = 1; step < std::min(left, longest); ++step) {
      const at::Tensor half = symmetric_product(terms, gram, gram, a);
      gram = symmetric_product(half, terms, half, a);
      terms = symmetric_product(gram, gram, gram, b, c);
      rest = symmetric_product(terms, rest, rest, a).add_(terms, diagonal);
      diagonal *= a;
    }
    x = is_tall ? x.baddbmm(x, rest, diagonal) : x.baddbmm(rest, x, diagonal);
  }
  return x;
}

double NewtonSchulz::cost(std::int64_t rows, std::int64_t columns) const {
  constexpr double kSymmetric = 0.6;
  const auto side = static_cast<double>(std::min(rows, columns));
  const auto length = static_cast<double>(std::max(rows, columns));
  const auto count = static_cast<double>(steps);
  const double runs = std::ceil(
      count / static_cast<double>(longest_run(rows, columns, at::kFloat)));
  return side * side *
         (runs * (1 + kSymmetric) * length +
          (4 * count - 3 * runs) * kSymmetric * side);
}

}  // namespace costep::detail
