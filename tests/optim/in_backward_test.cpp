#include "costep/optim/in_backward.h"

#include <torch/optim/adamw.h>

#include "tests/optim/support.h"

namespace costep::testing {
namespace {

at::Tensor loss_of(const Tensors& params, double input) {
  return params[0].mul(input).tanh().sum().mul(params[1]).sin().sum().mul(
      params[2]);
}

TEST(InBackward, EqualsStepsOnAccumulatedGradients) {
  for (const int period : {1, 3}) {
    const Tensors ours = random_params();
    const Tensors theirs = clones_of(ours);
    Optimizer optimizer(ours, AdamW{.lr = 0.01});
    apply_optimizer_in_backward(optimizer, {.accumulation_steps = period});
    torch::optim::AdamW peer(theirs, 0.01);
    for (int pass = 1; pass <= 9; ++pass) {
      loss_of(ours, 0.1 * pass).backward();
      loss_of(theirs, 0.1 * pass).backward();
      EXPECT_EQ(ours[0].grad().defined(), pass % period != 0);
      if (pass % period == 0) {
        peer.step();
        peer.zero_grad();
      }
      EXPECT_TRUE(close(ours, theirs, 1e-10));
    }
  }
}

TEST(InBackward, SurvivesUserHooksAndAChangeOfDtype) {
  const at::Tensor param = random_params(at::kFloat)[0];
  const at::Tensor expected = param.detach().to(at::kDouble) * 0.5;
  Optimizer optimizer({param}, SGD{.lr = 0.125});
  apply_optimizer_in_backward(optimizer);
  param.register_hook([](const at::Tensor& grad) { return grad * 2; });
  param.set_data(param.detach().to(at::kDouble));
  param.square().sum().backward();
  EXPECT_TRUE(close({param}, {expected}, 1e-12));
}

TEST(InBackward, EndsWithRemovalOrWithTheOptimizer) {
  const Tensors params = random_params();
  const Tensors before = clones_of(params);
  {
    Optimizer optimizer(params, SGD{});
    apply_optimizer_in_backward(optimizer);
    remove_optimizer_from_backward(optimizer);
    loss_of(params, 1).backward();
    apply_optimizer_in_backward(optimizer);
  }
  loss_of(params, 1).backward();
  EXPECT_TRUE(close(params, before));
}

TEST(InBackward, RefusesClippingAndASecondOwner) {
  const Tensors params = random_params();
  Optimizer clipping(params, SGD{}, {.max_grad_norm = 1});
  EXPECT_THAT([&] { apply_optimizer_in_backward(clipping); },
              refuses("max_grad_norm"));
  Optimizer first(params, SGD{});
  Optimizer second(params, SGD{});
  apply_optimizer_in_backward(first);
  EXPECT_THAT([&] { apply_optimizer_in_backward(second); },
              refuses("already belongs"));
}

}  // namespace
}  // namespace costep::testing
