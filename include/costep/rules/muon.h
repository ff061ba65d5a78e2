#pragma once

#include <optional>
#include <string>

#include "costep/rules/rule.h"

namespace costep {

/// Momentum that is made nearly orthogonal before it is applied (K. Jordan and
/// others, 2024). It is for the matrices of hidden layers.
///
///     buffer = momentum * buffer + (1 - momentum) * grad
///     X = buffer, or with Nesterov that blend once more;  X /= |X|
///     ns_steps times:  X = a X + (b X X' + c (X X')^2) X
///     param = (1 - lr * weight_decay) * param - adjusted lr * X
struct Muon {
  double lr = 1e-3;
  double weight_decay = 0.1;
  double momentum = 0.95;
  bool nesterov = true;
  std::array<double, 3> ns_coefficients{3.4445, -4.7750, 2.0315};
  double eps = 1e-7;
  std::int64_t ns_steps = 5;

  /// The factor of the rate for R rows and C columns: "original" is
  /// sqrt(max(1, R / C)), "match_rms_adamw" 0.2 sqrt(max(R, C)), and
  /// "spectral_unclamped" sqrt(R / C).
  std::string adjust_lr_fn = "original";

  /// For more than two dimensions: "flatten" joins all but the first, as for
  /// filters, and "stack" takes the last two as matrices, as for experts.
  std::string reshape = "none";

  /// Divides each row of X by the root of a moving average of its mean square,
  /// and then restores the norm of X (Z. Li and others, arXiv 2510.05491).
  bool normuon = false;
  double normuon_beta = 0.95;

  /// That of the iteration: "fastest", "bfloat16" or "float32".
  std::string ns_precision = "fastest";

  bool maximize = false;

  static constexpr const char* kName = "Muon";
  static constexpr bool kCountsSteps = false;

  void options(auto&& option) {
    option("lr", lr, kNonNegative);
    option("weight_decay", weight_decay, kNonNegative);
    option("momentum", momentum, kNonNegative);
    option("nesterov", nesterov);
    option("ns_coefficients", ns_coefficients, kFinite);
    option("eps", eps, kNonNegative);
    option("ns_steps", ns_steps, Range{.high = 100});
    option("adjust_lr_fn", adjust_lr_fn,
           {"original", "match_rms_adamw", "spectral_unclamped"});
    option("reshape", reshape, {"none", "flatten", "stack"});
    option("normuon", normuon);
    option("normuon_beta", normuon_beta, kBelowOne);
    option("ns_precision", ns_precision, {"fastest", "bfloat16", "float32"});
    option("maximize", maximize);
  }

  std::array<Slot, 2> slots() const {
    return {{{.name = "momentum_buffer", .moment = Moment::kFirst},
             {"row_var", normuon}}};
  }

  std::optional<Shape> shape(int slot, Extents sizes) const;
  const char* refusal(Extents sizes) const;
  double cost(Extents sizes) const;
  void update(std::span<const WholeTensor> batch) const;
};

}  // namespace costep
