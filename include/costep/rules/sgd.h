#pragma once

#include "costep/rules/rule.h"

namespace costep {

/// Stochastic gradient descent, with classical or Nesterov momentum (Sutskever
/// et al., 2013).
struct SGD {
  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
  bool maximize = false;

  static constexpr const char* kName = "SGD";
  static constexpr bool kCountsSteps = false;

  void options(auto&& option) {
    option("lr", lr, kNonNegative);
    option("momentum", momentum, kNonNegative);
    option("dampening", dampening, kFinite);
    option("weight_decay", weight_decay, kNonNegative);
    option("nesterov", nesterov);
    option("maximize", maximize);
  }

  const char* conflict() const {
    return nesterov && (momentum == 0 || dampening != 0)
               ? "nesterov needs momentum above 0 and dampening of 0"
               : nullptr;
  }

  Sparse sparse() const {
    return momentum == 0 && weight_decay == 0 ? Sparse::kRows
                                              : Sparse::kDensified;
  }

  std::array<Slot, 1> slots() const {
    return {{{.name = "momentum_buffer",
              .used = momentum != 0,
              .moment = Moment::kFirst}}};
  }

  template <class T>
  struct Update {
    WeightDecay<T> decay;
    T lr, momentum, gain;
    bool nesterov;

    // The first gradient enters the buffer undamped.
    Update(const SGD& rule, const Progress& now)
        : decay(rule.weight_decay, rule.lr),
          lr(rule.lr),
          momentum(rule.momentum),
          gain(now.fresh ? 1 : 1 - rule.dampening),
          nesterov(rule.nesterov) {}

    template <class V>
    COSTEP_HOST_DEVICE void operator()(V& param, V grad, V* state) const {
      decay(param, grad);
      if (momentum != 0) {
        V& buffer = state[0];
        buffer = momentum * buffer + gain * grad;
        grad = nesterov ? grad + momentum * buffer : buffer;
      }
      param = param - lr * grad;
    }
  };
};

}  // namespace costep
