#pragma once

#include "costep/rules/rule.h"

namespace costep {

/// Resilient propagation (Riedmiller and Braun, 1993): a step size per element
/// that grows while the gradient keeps its sign.
struct Rprop {
  double lr = 1e-2;
  std::array<double, 2> etas{0.5, 1.2};
  std::array<double, 2> step_sizes{1e-6, 50};
  bool maximize = false;

  static constexpr const char* kName = "Rprop";

  void options(auto&& option) {
    option("lr", lr, kNonNegative);
    option("etas", etas, kPositive);
    option("step_sizes", step_sizes, kUpToInfinity);
    option("maximize", maximize);
  }

  const char* conflict() const {
    if (etas[0] >= 1 || etas[1] <= 1) {
      return "the first of etas must be below 1 and the second above 1";
    }
    return step_sizes[0] > step_sizes[1]
               ? "the first of step_sizes must not exceed the second"
               : nullptr;
  }

  std::array<Slot, 2> slots() const {
    return {{{"prev"}, {"step_size", true, lr}}};
  }

  template <class T>
  struct Update {
    T shrink, grow, smallest, largest;

    Update(const Rprop& rule, const Progress& /*now*/)
        : shrink(rule.etas[0]),
          grow(rule.etas[1]),
          smallest(rule.step_sizes[0]),
          largest(rule.step_sizes[1]) {}

    template <class V>
    COSTEP_HOST_DEVICE void operator()(V& param, const V& grad,
                                       V* state) const {
      V& previous = state[0];
      V& size = state[1];
      const V trend = grad * previous;
      size = where(trend > V(0), grow * size,
                   where(trend < V(0), shrink * size, size));
      size = min(max(size, V(smallest)), V(largest));
      previous = where(trend < V(0), V(0), grad);
      param = param - sign(previous) * size;
    }
  };
};

}  // namespace costep
