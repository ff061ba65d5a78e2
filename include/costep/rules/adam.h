#pragma once

#include "costep/rules/moments.h"

namespace costep {

namespace detail {

/// The update of both Adam and AdamW.
template <class T>
struct AdamUpdate {
  WeightDecay<T> decay;
  Moments<T> moments;
  T step_size, root_debias, eps;
  bool amsgrad;

  template <class Rule>
  AdamUpdate(const Rule& rule, const Progress& now)
      : decay(rule.weight_decay, rule.lr, rule.decoupled_weight_decay),
        moments(rule.betas),
        step_size(rule.lr / now.debias(rule.betas[0])),
        root_debias(1 / std::sqrt(now.debias(rule.betas[1]))),
        eps(rule.eps),
        amsgrad(rule.amsgrad) {}

  template <class V>
  COSTEP_HOST_DEVICE void operator()(V& param, V grad, V* state) const {
    decay(param, grad);
    moments(grad, state);
    V square = state[1];
    if (amsgrad) {
      square = state[2] = max(state[2], square);
    }
    param = param - step_size * state[0] / (sqrt(square) * root_debias + eps);
  }
};

inline std::array<Slot, 3> adam_slots(bool amsgrad) {
  return {
      {{.name = "exp_avg", .moment = Moment::kFirst},
       {.name = "exp_avg_sq", .moment = Moment::kSecond},
       {.name = "max_exp_avg_sq", .used = amsgrad, .moment = Moment::kSecond}}};
}

}  // namespace detail

/// Adam (Kingma and Ba, 2015), with AMSGrad as an option.
struct Adam {
  double lr = 1e-3;
  std::array<double, 2> betas{0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0;
  bool amsgrad = false;
  bool maximize = false;
  bool decoupled_weight_decay = false;

  static constexpr const char* kName = "Adam";

  void options(auto&& option) {
    detail::adam_options(*this, option);
    option("amsgrad", amsgrad);
    option("decoupled_weight_decay", decoupled_weight_decay);
  }

  std::array<Slot, 3> slots() const { return detail::adam_slots(amsgrad); }

  template <class T>
  using Update = detail::AdamUpdate<T>;
};

/// Adam with decoupled weight decay (Loshchilov and Hutter, 2019).
struct AdamW {
  double lr = 1e-3;
  std::array<double, 2> betas{0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 1e-2;
  bool amsgrad = false;
  bool maximize = false;

  static constexpr const char* kName = "AdamW";
  static constexpr bool decoupled_weight_decay = true;

  void options(auto&& option) {
    detail::adam_options(*this, option);
    option("amsgrad", amsgrad);
  }

  std::array<Slot, 3> slots() const { return detail::adam_slots(amsgrad); }

  template <class T>
  using Update = detail::AdamUpdate<T>;
};

}  // namespace costep
