#pragma once

#include "costep/rules/rule.h"

namespace costep {

/// Gradients divided by their running root mean square or, centered, by their
/// running standard deviation (Tieleman and Hinton, 2012; Graves, 2013).
struct RMSprop {
  double lr = 1e-2;
  double alpha = 0.99;
  double eps = 1e-8;
  double weight_decay = 0;
  double momentum = 0;
  bool centered = false;
  bool maximize = false;

  static constexpr const char* kName = "RMSprop";

  void options(auto&& option) {
    option("lr", lr, kNonNegative);
    option("alpha", alpha, kNonNegative);
    option("eps", eps, kNonNegative);
    option("weight_decay", weight_decay, kNonNegative);
    option("momentum", momentum, kNonNegative);
    option("centered", centered);
    option("maximize", maximize);
  }

  std::array<Slot, 3> slots() const {
    return {{{"square_avg"},
             {"grad_avg", centered},
             {"momentum_buffer", momentum != 0}}};
  }

  template <class T>
  struct Update {
    WeightDecay<T> decay;
    T lr, alpha, gain, eps, momentum;
    bool centered;

    Update(const RMSprop& rule, const Progress& /*now*/)
        : decay(rule.weight_decay, rule.lr),
          lr(rule.lr),
          alpha(rule.alpha),
          gain(1 - rule.alpha),
          eps(rule.eps),
          momentum(rule.momentum),
          centered(rule.centered) {}

    template <class V>
    COSTEP_HOST_DEVICE void operator()(V& param, V grad, V* state) const {
      decay(param, grad);
      V spread = state[0] = alpha * state[0] + gain * grad * grad;
      if (centered) {
        V& mean = state[1];
        mean = blend(mean, grad, gain);
        spread = spread - mean * mean;
      }
      V move = grad / (sqrt(spread) + eps);
      if (momentum != 0) {
        move = state[2] = momentum * state[2] + move;
      }
      param = param - lr * move;
    }
  };
};

}  // namespace costep
