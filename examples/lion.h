#pragma once

// A rule of one's own: Lion (Chen et al., 2023), which moves every weight by
// the same amount, in the direction of its momentum.

#include "costep/custom_rule.h"

struct Lion {
  double lr = 1e-4;
  std::array<double, 2> betas{0.9, 0.99};
  double weight_decay = 0;

  static constexpr const char* kName = "Lion";

  /// Names the options, for checks, schedulers and checkpoints.
  void options(auto&& option) {
    option("lr", lr, costep::kNonNegative);
    option("betas", betas, costep::kBelowOne);
    option("weight_decay", weight_decay, costep::kNonNegative);
  }

  /// The state of each element.
  static std::array<costep::Slot, 1> slots() { return {{{"exp_avg"}}}; }

  /// One step's constants in precision T, and the update of one number V.
  template <class T>
  struct Update {
    T lr, keep, gain1, gain2;

    Update(const Lion& rule, const costep::Progress& /*now*/)
        : lr(rule.lr),
          keep(1 - rule.lr * rule.weight_decay),
          gain1(1 - rule.betas[0]),
          gain2(1 - rule.betas[1]) {}

    template <class V>
    COSTEP_HOST_DEVICE void operator()(V& param, const V& grad,
                                       V* state) const {
      V& momentum = state[0];
      param = keep * param -
              lr * costep::sign(costep::blend(momentum, grad, gain1));
      momentum = costep::blend(momentum, grad, gain2);
    }
  };
};
