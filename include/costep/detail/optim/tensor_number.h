#pragma once

#include <ATen/core/TensorBase.h>

#include <utility>

namespace costep::detail {

/// The number type that runs a rule in ATen operations, on any device: a whole
/// tensor, or a constant that stands for one.
class TensorNumber {
 public:
  /// The outcome of a comparison, with the dtype of what was compared.
  struct Mask {
    at::TensorBase bits;
    c10::ScalarType dtype;
  };

  // NOLINTNEXTLINE(*-explicit-*): rules mix constants with numbers.
  TensorNumber(double constant = 0) : constant_(constant) {}
  explicit TensorNumber(at::TensorBase tensor) : tensor_(std::move(tensor)) {}

  /// Undefined if this is a constant.
  const at::TensorBase& tensor() const { return tensor_; }
  double constant() const { return constant_; }

  friend TensorNumber operator+(const TensorNumber& a, const TensorNumber& b);
  friend TensorNumber operator-(const TensorNumber& a, const TensorNumber& b);
  friend TensorNumber operator*(const TensorNumber& a, const TensorNumber& b);
  friend TensorNumber operator/(const TensorNumber& a, const TensorNumber& b);
  friend TensorNumber operator-(const TensorNumber& a);
  friend Mask operator<(const TensorNumber& a, const TensorNumber& b);
  friend Mask operator>(const TensorNumber& a, const TensorNumber& b);
  friend TensorNumber where(const Mask& mask, const TensorNumber& a,
                            const TensorNumber& b);
  friend TensorNumber sqrt(const TensorNumber& a);
  friend TensorNumber abs(const TensorNumber& a);
  friend TensorNumber max(const TensorNumber& a, const TensorNumber& b);
  friend TensorNumber min(const TensorNumber& a, const TensorNumber& b);

 private:
  at::TensorBase tensor_;
  double constant_ = 0;
};

}  // namespace costep::detail
