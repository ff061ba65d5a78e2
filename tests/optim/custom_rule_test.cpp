#include "examples/lion.h"
#include "tests/optim/support.h"

namespace costep::testing {
namespace {

TEST(CustomRule, LionFollowsItsPaperInEveryLayout) {
  const Tensors params{at::randn({37}, at::kDouble),
                       at::randn({6, 10}, at::kDouble).select(1, 3)};
  Tensors weights = clones_of(params);
  Tensors momenta{weights[0] * 0, weights[1] * 0};
  Optimizer optimizer(params, Lion{.lr = 0.1, .weight_decay = 0.2});
  for (int step = 0; step < 5; ++step) {
    const Tensors grads = random_like(params);
    optimizer.apply_gradients(grads);
    for (std::size_t i = 0; i < params.size(); ++i) {
      weights[i] -=
          0.1 * ((0.9 * momenta[i] + 0.1 * grads[i]).sign() + 0.2 * weights[i]);
      momenta[i] = 0.99 * momenta[i] + 0.01 * grads[i];
    }
  }
  EXPECT_TRUE(close(params, weights, 1e-12));
  EXPECT_TRUE(
      close({optimizer.state_dict().param_groups[0].params[1].at("exp_avg")},
            {momenta[1]}, 1e-12));
  EXPECT_THAT([&] { optimizer.set_options(0, {{"lr", -1.0}}); },
              refuses("Lion: lr must"));
}

}  // namespace
}  // namespace costep::testing
