#pragma once

#include <cmath>

#include "costep/rules/rule.h"

namespace costep::kernels {

/// The number type of one element, on the host or on a GPU.
template <class T>
struct Scalar {
  T value;

  // NOLINTNEXTLINE(*-explicit-*): rules mix constants with numbers.
  COSTEP_HOST_DEVICE Scalar(T x = 0) : value(x) {}

  friend COSTEP_HOST_DEVICE Scalar operator+(Scalar a, Scalar b) {
    return a.value + b.value;
  }
  friend COSTEP_HOST_DEVICE Scalar operator-(Scalar a, Scalar b) {
    return a.value - b.value;
  }
  friend COSTEP_HOST_DEVICE Scalar operator*(Scalar a, Scalar b) {
    return a.value * b.value;
  }
  friend COSTEP_HOST_DEVICE Scalar operator/(Scalar a, Scalar b) {
    return a.value / b.value;
  }
  friend COSTEP_HOST_DEVICE Scalar operator-(Scalar a) { return -a.value; }
  friend COSTEP_HOST_DEVICE bool operator<(Scalar a, Scalar b) {
    return a.value < b.value;
  }
  friend COSTEP_HOST_DEVICE bool operator>(Scalar a, Scalar b) {
    return a.value > b.value;
  }
  friend COSTEP_HOST_DEVICE Scalar where(bool condition, Scalar a, Scalar b) {
    return condition ? a : b;
  }
  friend COSTEP_HOST_DEVICE Scalar sqrt(Scalar a) { return std::sqrt(a.value); }
  friend COSTEP_HOST_DEVICE Scalar abs(Scalar a) { return std::fabs(a.value); }
  friend COSTEP_HOST_DEVICE Scalar max(Scalar a, Scalar b) {
    return a > b || std::isnan(a.value) ? a : b;
  }
  friend COSTEP_HOST_DEVICE Scalar min(Scalar a, Scalar b) {
    return a < b || std::isnan(a.value) ? a : b;
  }
};

}  // namespace costep::kernels
