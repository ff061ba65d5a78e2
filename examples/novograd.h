#pragma once

// A rule of one's own that needs whole tensors: NovoGrad (Ginsburg et al.,
// 2019), which divides each gradient by a moving average of its norm.

#include "costep/custom_rule.h"

struct NovoGrad {
  double lr = 1e-2;
  std::array<double, 2> betas{0.95, 0.98};
  double weight_decay = 0;

  static constexpr const char* kName = "NovoGrad";

  void options(auto&& option) {
    option("lr", lr, costep::kNonNegative);
    option("betas", betas, costep::kBelowOne);
    option("weight_decay", weight_decay, costep::kNonNegative);
  }

  static std::array<costep::Slot, 2> slots() {
    return {{{"exp_avg"}, {"squared_norm"}}};
  }

  /// The first slot is like the parameter, and the second is one number.
  static costep::Shape shape(int slot, costep::Extents sizes) {
    return slot == 0 ? costep::Shape(sizes.begin(), sizes.end())
                     : costep::Shape{1};
  }

  void update(const costep::WholeTensor& tensor) const {
    const at::Tensor grad = tensor.grad();
    const at::Tensor& momentum = tensor.state[0];
    const at::Tensor& square = tensor.state[1];
    square.lerp_(grad.square().sum(), tensor.now.step == 1 ? 1 : 1 - betas[1]);
    momentum.mul_(betas[0])
        .add_(grad.div(square.sqrt().add(1e-8).squeeze()))
        .add_(tensor.param, weight_decay);
    tensor.param.sub_(momentum, lr);
  }
};
