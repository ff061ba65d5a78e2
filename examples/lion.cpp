// Fits a linear map with the rule in lion.h, updating inside backward().

#include "lion.h"

#include <ATen/ops/randn.h>
#include <ATen/ops/zeros.h>

#include <cstdio>

#include "costep/optim.h"

int main() try {
  constexpr int kSteps = 400;
  const at::Tensor x = at::randn({256, 8});
  const at::Tensor y = x.mm(at::randn({8, 4}));
  const at::Tensor weight = at::zeros({8, 4}).requires_grad_();

  costep::Optimizer optimizer({weight}, Lion{.lr = 0.05});
  costep::LrScheduler scheduler(optimizer, costep::schedules::cosine(kSteps));
  costep::apply_optimizer_in_backward(optimizer);

  for (int step = 0; step <= kSteps; ++step) {
    const at::Tensor loss = x.mm(weight).sub(y).square().mean();
    loss.backward();
    scheduler.step();
    if (step % 100 == 0) {
      std::printf("step %3d  loss %.6f\n", step, loss.item<double>());
    }
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "lion: %s\n", error.what());
  return 1;
}
