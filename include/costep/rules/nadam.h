#pragma once

#include "costep/rules/moments.h"

namespace costep {

/// Adam with Nesterov momentum on a warming schedule (Dozat, 2016).
struct NAdam {
  double lr = 2e-3;
  std::array<double, 2> betas{0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0;
  double momentum_decay = 4e-3;
  bool decoupled_weight_decay = false;
  bool maximize = false;

  static constexpr const char* kName = "NAdam";
  static constexpr const char* kScalarName = "mu_product";

  void options(auto&& option) {
    detail::adam_options(*this, option);
    option("momentum_decay", momentum_decay, kNonNegative);
    option("decoupled_weight_decay", decoupled_weight_decay);
  }

  static std::array<Slot, 2> slots() { return {{{"exp_avg"}, {"exp_avg_sq"}}}; }

  /// The momentum of a step.
  double mu(double step) const {
    return betas[0] * (1 - 0.5 * std::pow(0.96, step * momentum_decay));
  }

  /// torch.optim takes this product in float32.
  double advance(double mu_product, double step) const {
    return mu_product * static_cast<float>(mu(step));
  }

  template <class T>
  struct Update {
    WeightDecay<T> decay;
    Moments<T> moments;
    T grad_size, mean_size, root_debias, eps;

    Update(const NAdam& rule, const Progress& now)
        : decay(rule.weight_decay, rule.lr, rule.decoupled_weight_decay),
          moments(rule.betas),
          grad_size(rule.lr * (1 - rule.mu(now.step)) / (1 - now.scalar)),
          mean_size(rule.lr * rule.mu(now.step + 1) /
                    (1 - now.scalar * rule.mu(now.step + 1))),
          root_debias(1 / std::sqrt(now.debias(rule.betas[1]))),
          eps(rule.eps) {}

    template <class V>
    COSTEP_HOST_DEVICE void operator()(V& param, V grad, V* state) const {
      decay(param, grad);
      moments(grad, state);
      param = param - (grad_size * grad + mean_size * state[0]) /
                          (sqrt(state[1]) * root_debias + eps);
    }
  };
};

}  // namespace costep
