#include "costep/comm/spawn.h"
#include "costep/parallel/zero.h"
#include "examples/lion.h"
#include "examples/novograd.h"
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

TEST(CustomRule, NovoGradFollowsItsPaperOnThreeRanks) {
  const Tensors start{at::randn({37}, at::kDouble),
                      at::randn({6, 10}, at::kDouble).t(),
                      at::randn({}, at::kDouble)};
  const std::vector<Tensors> grads{random_like(start), random_like(start)};
  Tensors expected;
  for (std::size_t i = 0; i < start.size(); ++i) {
    const at::Tensor first = grads[0][i].norm();
    const at::Tensor second =
        (0.98 * first.square() + 0.02 * grads[1][i].norm().square()).sqrt();
    expected.push_back(
        start[i] - 0.1 * (1.95 * grads[0][i] / first + grads[1][i] / second));
  }
  spawn(3, [&](const Group& world) {
    const Tensors params = clones_of(start);
    ZeroRedundancyOptimizer zero(params, world, NovoGrad{.lr = 0.1});
    for (const Tensors& step : grads) {
      for (std::size_t i = 0; i < params.size(); ++i) {
        params[i].mutable_grad() = step[i];
      }
      zero.step();
    }
    EXPECT_TRUE(close(params, expected, 1e-7));
  });
}

TEST(Options, NumbersOfAnyTypeAndChoicesAreTaken) {
  const OptionMap options =
      AnyRule::named("Muon", {{"lr", 1},
                              {"ns_steps", 3.0},
                              {"ns_coefficients", OptionTuple{2, -1.5, 0.5}},
                              {"reshape", "stack"}})
          .options();
  EXPECT_EQ(options, AnyRule(Muon{.lr = 1,
                                  .ns_coefficients = {2, -1.5, 0.5},
                                  .ns_steps = 3,
                                  .reshape = "stack"})
                         .options());
  EXPECT_THAT([] { Optimizer({at::ones({2})}, Muon{}); },
              refuses("takes only matrices"));
}

}  // namespace
}  // namespace costep::testing
