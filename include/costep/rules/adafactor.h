#pragma once

#include <optional>

#include "costep/rules/rule.h"

namespace costep {

/// Keeps the mean squared gradient of each row and of each column, in place of
/// each element's (N. Shazeer and M. Stern, 2018).
///
///     U = grad / max(sqrt(row * column / mean(row)), eps[0])
///     param = (1 - lr * weight_decay) * param - U / max(1, rms(U) / d)
///             * max(eps[1], rms(param)) * min(lr, 1 / sqrt(step))
struct Adafactor {
  double lr = 1e-2;
  double beta2_decay = -0.8;

  /// By default the first is the spacing of the parameter's dtype at 1.
  std::array<std::optional<double>, 2> eps{std::nullopt, 1e-3};
  double d = 1;
  double weight_decay = 0;
  bool maximize = false;

  static constexpr const char* kName = "Adafactor";

  void options(auto&& option) {
    option("lr", lr, kNonNegative);
    option("beta2_decay", beta2_decay,
           Range{.low = kFinite.low, .high = 0, .open_high = false});
    option("eps", eps, kNonNegative);
    option("d", d, Range{.low = 1, .open_high = false});
    option("weight_decay", weight_decay, kNonNegative);
    option("maximize", maximize);
  }

  const char* conflict() const {
    return eps[1] ? nullptr : "the second eps must be a number";
  }

  /// A vector has only the last, and anything else only the first two.
  static std::array<Slot, 3> slots() {
    return {{{"row_var"}, {"col_var"}, {"variance"}}};
  }

  static std::optional<Shape> shape(int slot, Extents sizes);
  void update(const WholeTensor& tensor) const;
};

}  // namespace costep
