#pragma once

#include <algorithm>

#include "costep/rules/rule.h"

namespace costep {

/// SGD at a decaying rate, which keeps the mean of the weights since step `t0`
/// (Polyak and Juditsky, 1992).
struct ASGD {
  double lr = 1e-2;
  double lambd = 1e-4;
  double alpha = 0.75;
  double t0 = 1e6;
  double weight_decay = 0;
  bool maximize = false;

  static constexpr const char* kName = "ASGD";

  /// The rate, and the share of the new weights in the mean.
  static constexpr std::array kCarried{"eta", "mu"};

  void options(auto&& option) {
    option("lr", lr, kNonNegative);
    option("lambd", lambd, kFinite);
    option("alpha", alpha, kFinite);
    option("t0", t0, Range{.low = kFinite.low, .open_high = false});
    option("weight_decay", weight_decay, kNonNegative);
    option("maximize", maximize);
  }

  static std::array<Slot, 1> slots() { return {{{"ax"}}}; }

  Scalars carry(double step) const {
    return {static_cast<float>(lr / std::pow(1 + lambd * lr * step, alpha)),
            static_cast<float>(step == 0 ? 1 : 1 / std::max(1.0, step - t0))};
  }

  template <class T>
  struct Update {
    WeightDecay<T> decay;
    T eta, keep, mu;

    Update(const ASGD& rule, const Progress& now)
        : decay(rule.weight_decay, rule.lr),
          eta(now.carried[0]),
          keep(1 - rule.lambd * now.carried[0]),
          mu(now.carried[1]) {}

    template <class V>
    COSTEP_HOST_DEVICE void operator()(V& param, V grad, V* state) const {
      decay(param, grad);
      param = keep * param - eta * grad;
      state[0] = mu == 1 ? param : blend(state[0], param, mu);
    }
  };
};

}  // namespace costep
