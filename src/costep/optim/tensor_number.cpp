#include "costep/detail/optim/tensor_number.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/scalar_tensor.h>

namespace costep::detail {
namespace {

/// `a` as a tensor. A constant has no dimensions, so it takes on the dtype and
/// the device of the other operand.
at::Tensor operand(const TensorNumber& a) {
  return a.tensor().defined() ? at::Tensor(a.tensor())
                              : at::scalar_tensor(a.constant(), at::kDouble);
}

/// Applies an ATen operation that takes a tensor or a scalar on its right.
template <class Op>
at::Tensor combine(const TensorNumber& a, const TensorNumber& b, const Op& op) {
  if (!b.tensor().defined()) {
    return op(operand(a), at::Scalar(b.constant()));
  }
  const at::Tensor right(b.tensor());
  return op(
      a.tensor().defined() ? operand(a) : at::full_like(right, a.constant()),
      right);
}

/// The same, but without filling a tensor for a constant on the left.
template <class Op>
TensorNumber commute(const TensorNumber& a, const TensorNumber& b,
                     const Op& op) {
  return TensorNumber(a.tensor().defined() ? combine(a, b, op)
                                           : combine(b, a, op));
}

}  // namespace

TensorNumber operator+(const TensorNumber& a, const TensorNumber& b) {
  return commute(a, b, [](const auto& x, const auto& y) { return x.add(y); });
}

TensorNumber operator-(const TensorNumber& a, const TensorNumber& b) {
  return TensorNumber(
      combine(a, b, [](const auto& x, const auto& y) { return x.sub(y); }));
}

TensorNumber operator*(const TensorNumber& a, const TensorNumber& b) {
  return commute(a, b, [](const auto& x, const auto& y) { return x.mul(y); });
}

TensorNumber operator/(const TensorNumber& a, const TensorNumber& b) {
  return TensorNumber(
      combine(a, b, [](const auto& x, const auto& y) { return x.div(y); }));
}

TensorNumber operator-(const TensorNumber& a) {
  return TensorNumber(operand(a).neg());
}

TensorNumber::Mask operator<(const TensorNumber& a, const TensorNumber& b) {
  if (!a.tensor().defined() && b.tensor().defined()) {
    return {operand(b).gt(a.constant()), b.tensor().scalar_type()};
  }
  return {combine(a, b, [](const auto& x, const auto& y) { return x.lt(y); }),
          operand(a).scalar_type()};
}

TensorNumber::Mask operator>(const TensorNumber& a, const TensorNumber& b) {
  return b < a;
}

TensorNumber where(const TensorNumber::Mask& mask, const TensorNumber& a,
                   const TensorNumber& b) {
  const at::Tensor bits(mask.bits);
  const auto filled = [&](const TensorNumber& x) {
    return x.tensor().defined() ? operand(x)
                                : at::full_like(bits, x.constant(), mask.dtype);
  };
  return TensorNumber(filled(a).where(bits, filled(b)));
}

TensorNumber sqrt(const TensorNumber& a) {
  return TensorNumber(operand(a).sqrt());
}

TensorNumber abs(const TensorNumber& a) {
  return TensorNumber(operand(a).abs());
}

TensorNumber max(const TensorNumber& a, const TensorNumber& b) {
  return commute(a, b,
                 [](const auto& x, const auto& y) { return x.clamp_min(y); });
}

TensorNumber min(const TensorNumber& a, const TensorNumber& b) {
  return commute(a, b,
                 [](const auto& x, const auto& y) { return x.clamp_max(y); });
}

}  // namespace costep::detail
