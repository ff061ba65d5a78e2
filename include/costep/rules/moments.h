#pragma once

#include "costep/rules/rule.h"

namespace costep {

/// The moving averages of the gradient and its square that the Adam family
/// keeps in its first two slots.
template <class T>
struct Moments {
  T gain1, beta2, gain2;

  explicit Moments(const std::array<double, 2>& betas)
      : gain1(1 - betas[0]), beta2(betas[1]), gain2(1 - betas[1]) {}

  template <class V>
  COSTEP_HOST_DEVICE void operator()(const V& grad, V* state) const {
    state[0] = blend(state[0], grad, gain1);
    state[1] = beta2 * state[1] + gain2 * grad * grad;
  }
};

namespace detail {

/// Lists the options that the Adam family has in common.
void adam_options(auto& rule, auto& option) {
  option("lr", rule.lr, kNonNegative);
  option("betas", rule.betas, kBelowOne);
  option("eps", rule.eps, kNonNegative);
  option("weight_decay", rule.weight_decay, kNonNegative);
  option("maximize", rule.maximize);
}

}  // namespace detail

}  // namespace costep
