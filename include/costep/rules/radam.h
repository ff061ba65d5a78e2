#pragma once

#include "costep/rules/moments.h"

namespace costep {

/// Adam with its variance rectified (Liu et al., 2020).
struct RAdam {
  double lr = 1e-3;
  std::array<double, 2> betas{0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0;
  bool decoupled_weight_decay = false;
  bool maximize = false;

  static constexpr const char* kName = "RAdam";

  void options(auto&& option) {
    detail::adam_options(*this, option);
    option("decoupled_weight_decay", decoupled_weight_decay);
  }

  static std::array<Slot, 2> slots() { return {{{"exp_avg"}, {"exp_avg_sq"}}}; }

  template <class T>
  struct Update {
    WeightDecay<T> decay;
    Moments<T> moments;
    T step_size = 0;
    T eps;
    bool adaptive = false;

    Update(const RAdam& rule, const Progress& now)
        : decay(rule.weight_decay, rule.lr, rule.decoupled_weight_decay),
          moments(rule.betas),
          eps(rule.eps) {
      const double debias2 = now.debias(rule.betas[1]);
      const double rho_limit = 2 / (1 - rule.betas[1]) - 1;
      const double rho = rho_limit - 2 * now.step *
                                         std::pow(rule.betas[1], now.step) /
                                         debias2;
      double size = rule.lr / now.debias(rule.betas[0]);
      if (rho > 5) {
        adaptive = true;
        size *= std::sqrt(debias2 * (rho - 4) * (rho - 2) * rho_limit /
                          ((rho_limit - 4) * (rho_limit - 2) * rho));
      }
      step_size = static_cast<T>(size);
    }

    template <class V>
    COSTEP_HOST_DEVICE void operator()(V& param, V grad, V* state) const {
      decay(param, grad);
      moments(grad, state);
      const V move = step_size * state[0];
      param = param - (adaptive ? move / (sqrt(state[1]) + eps) : move);
    }
  };
};

}  // namespace costep
