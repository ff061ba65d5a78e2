#pragma once

#include "costep/rules/rule.h"

namespace costep {

/// Rates scaled by each element's summed squared gradients (Duchi et al.,
/// 2011).
struct Adagrad {
  double lr = 1e-2;
  double lr_decay = 0;
  double weight_decay = 0;
  double initial_accumulator_value = 0;
  double eps = 1e-10;
  bool maximize = false;

  static constexpr const char* kName = "Adagrad";

  void options(auto&& option) {
    option("lr", lr, kNonNegative);
    option("lr_decay", lr_decay, kNonNegative);
    option("weight_decay", weight_decay, kNonNegative);
    option("initial_accumulator_value", initial_accumulator_value,
           kNonNegative);
    option("eps", eps, kNonNegative);
    option("maximize", maximize);
  }

  Sparse sparse() const {
    return weight_decay == 0 ? Sparse::kRows : Sparse::kDensified;
  }

  std::array<Slot, 1> slots() const {
    return {{{"sum", true, initial_accumulator_value}}};
  }

  template <class T>
  struct Update {
    WeightDecay<T> decay;
    T step_size, eps;

    Update(const Adagrad& rule, const Progress& now)
        : decay(rule.weight_decay, rule.lr),
          step_size(rule.lr / (1 + (now.step - 1) * rule.lr_decay)),
          eps(rule.eps) {}

    template <class V>
    COSTEP_HOST_DEVICE void operator()(V& param, V grad, V* state) const {
      V& sum = state[0];
      decay(param, grad);
      sum = sum + grad * grad;
      param = param - step_size * grad / (sqrt(sum) + eps);
    }
  };
};

}  // namespace costep
