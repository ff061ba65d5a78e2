#pragma once

#include "costep/rules/rule.h"

namespace costep {

/// Rates from the ratio of past moves to past gradients (Zeiler, 2012).
struct Adadelta {
  double lr = 1;
  double rho = 0.9;
  double eps = 1e-6;
  double weight_decay = 0;
  bool maximize = false;

  static constexpr const char* kName = "Adadelta";

  void options(auto&& option) {
    option("lr", lr, kNonNegative);
    option("rho", rho, kUpToOne);
    option("eps", eps, kNonNegative);
    option("weight_decay", weight_decay, kNonNegative);
    option("maximize", maximize);
  }

  static std::array<Slot, 2> slots() {
    return {{{"square_avg"}, {"acc_delta"}}};
  }

  template <class T>
  struct Update {
    WeightDecay<T> decay;
    T lr, rho, gain, eps;

    Update(const Adadelta& rule, const Progress& /*now*/)
        : decay(rule.weight_decay, rule.lr),
          lr(rule.lr),
          rho(rule.rho),
          gain(1 - rule.rho),
          eps(rule.eps) {}

    template <class V>
    COSTEP_HOST_DEVICE void operator()(V& param, V grad, V* state) const {
      V& grad_square = state[0];
      V& move_square = state[1];
      decay(param, grad);
      grad_square = rho * grad_square + gain * grad * grad;
      const V move = sqrt((move_square + eps) / (grad_square + eps)) * grad;
      move_square = rho * move_square + gain * move * move;
      param = param - lr * move;
    }
  };
};

}  // namespace costep
