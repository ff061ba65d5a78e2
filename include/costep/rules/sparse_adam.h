#pragma once

#include "costep/rules/moments.h"

namespace costep {

/// Adam for sparse gradients: only the rows that a gradient names move, and
/// only their moments decay. Adam is from Kingma and Ba, 2015.
struct SparseAdam {
  double lr = 1e-3;
  std::array<double, 2> betas{0.9, 0.999};
  double eps = 1e-8;
  bool maximize = false;

  static constexpr const char* kName = "SparseAdam";

  void options(auto&& option) {
    option("lr", lr, kNonNegative);
    option("betas", betas, kBelowOne);
    option("eps", eps, kPositive);
    option("maximize", maximize);
  }

  static Sparse sparse() { return Sparse::kRowsOnly; }

  static std::array<Slot, 2> slots() { return {{{"exp_avg"}, {"exp_avg_sq"}}}; }

  template <class T>
  struct Update {
    Moments<T> moments;
    T step_size, eps;

    Update(const SparseAdam& rule, const Progress& now)
        : moments(rule.betas),
          step_size(rule.lr * std::sqrt(now.debias(rule.betas[1])) /
                    now.debias(rule.betas[0])),
          eps(rule.eps) {}

    template <class V>
    COSTEP_HOST_DEVICE void operator()(V& param, const V& grad,
                                       V* state) const {
      moments(grad, state);
      param = param - step_size * state[0] / (sqrt(state[1]) + eps);
    }
  };
};

}  // namespace costep
