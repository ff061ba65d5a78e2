#pragma once

#include "costep/rules/moments.h"

namespace costep {

/// Adam under the infinity norm (Kingma and Ba, 2015).
struct Adamax {
  double lr = 2e-3;
  std::array<double, 2> betas{0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0;
  bool maximize = false;

  static constexpr const char* kName = "Adamax";

  void options(auto&& option) { detail::adam_options(*this, option); }

  static std::array<Slot, 2> slots() { return {{{"exp_avg"}, {"exp_inf"}}}; }

  template <class T>
  struct Update {
    WeightDecay<T> decay;
    T step_size, gain1, beta2, eps;

    Update(const Adamax& rule, const Progress& now)
        : decay(rule.weight_decay, rule.lr),
          step_size(rule.lr / now.debias(rule.betas[0])),
          gain1(1 - rule.betas[0]),
          beta2(rule.betas[1]),
          eps(rule.eps) {}

    template <class V>
    COSTEP_HOST_DEVICE void operator()(V& param, V grad, V* state) const {
      V& mean = state[0];
      V& peak = state[1];
      decay(param, grad);
      mean = blend(mean, grad, gain1);
      peak = max(beta2 * peak, abs(grad) + eps);
      param = param - step_size * mean / peak;
    }
  };
};

}  // namespace costep
