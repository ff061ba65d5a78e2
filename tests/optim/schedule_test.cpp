#include <torch/optim/schedulers/step_lr.h>
#include <torch/optim/sgd.h>
#include <torch/serialize/output-archive.h>

#include "costep/optim/lr_scheduler.h"
#include "costep/torch_adapter.h"
#include "tests/optim/support.h"

namespace costep::testing {
namespace {

using ::testing::DoubleNear;
using ::testing::Pointwise;

std::vector<double> rates_of(Schedule schedule, int steps) {
  Optimizer optimizer(random_params(), SGD{.lr = 2});
  LrScheduler scheduler(optimizer, std::move(schedule));
  std::vector<double> rates;
  for (; scheduler.steps() < steps; scheduler.step()) {
    rates.push_back(optimizer.lr());
  }
  return rates;
}

TEST(LrScheduler, FollowsItsSchedule) {
  EXPECT_THAT(rates_of(schedules::step_decay(2, 0.5), 5),
              Pointwise(DoubleNear(1e-12), {2.0, 2.0, 1.0, 1.0, 0.5}));
  EXPECT_THAT(rates_of(schedules::linear(1, 0.5, 2), 4),
              Pointwise(DoubleNear(1e-12), {2.0, 1.5, 1.0, 1.0}));
  EXPECT_THAT(
      rates_of(schedules::warm_up(2, schedules::cosine(3)), 7),
      Pointwise(DoubleNear(1e-12), {1.0, 2.0, 2.0, 1.5, 0.5, 0.0, 0.0}));
  EXPECT_THAT([] { schedules::cosine(0); }, refuses("at least 1 step"));
  EXPECT_THAT([] { rates_of(schedules::linear(1, -1, 1), 2); },
              refuses("factor at step 1"));
}

TEST(LrScheduler, ScalesEachGroupAndResumes) {
  const Tensors params = random_params();
  Optimizer optimizer(
      {{{params[0]}, SGD{.lr = 1}}, {{params[1]}, Adam{.lr = 4}}});
  LrScheduler(optimizer, schedules::step_decay(1, 0.5)).set_steps(2);
  EXPECT_EQ(optimizer.lr(0), 0.25);
  EXPECT_EQ(optimizer.lr(1), 1);
}

TEST(LrScheduler, FollowsAMovedOptimizerAndMissesADestroyedOne) {
  Optimizer first(random_params(), SGD{.lr = 1});
  LrScheduler scheduler(first, schedules::step_decay(1, 0.5));
  {
    const Optimizer second = std::move(first);
    scheduler.step();
    EXPECT_EQ(second.lr(), 0.5);
  }
  EXPECT_THAT([&] { scheduler.step(); }, refuses("has been destroyed"));
}

TEST(LrScheduler, DrivesALibTorchOptimizer) {
  torch::optim::SGD stock(random_params(), 4);
  LrScheduler(stock, schedules::step_decay(1, 0.5)).set_steps(3);
  EXPECT_EQ(stock.param_groups()[0].options().get_lr(), 0.5);
}

TEST(TorchAdapter, FollowsAnOptimizerThatMoves) {
  const Tensors params = random_params();
  const at::Tensor before = params[0].detach().clone();
  auto first = std::make_unique<Optimizer>(params, SGD{.lr = 1});
  TorchAdapter adapter(*first);
  const Optimizer second = std::move(*first);
  EXPECT_THAT([&] { first->step(); }, refuses("moved from"));
  EXPECT_THAT([&] { first->zero_grad(); }, refuses("moved from"));
  EXPECT_THAT([&] { first->state_dict(); }, refuses("moved from"));
  EXPECT_THAT([&] { TorchAdapter{*first}; }, refuses("moved from"));
  first.reset();

  adapter.param_groups()[0].options().set_lr(0.5);
  EXPECT_EQ(second.lr(), 0.5);
  params[0].sum().backward();
  adapter.step();
  EXPECT_TRUE(close({params[0]}, {before - 0.5}, 1e-12));
}

TEST(TorchAdapter, ServesLibTorchSchedulers) {
  const Tensors params = random_params();
  Optimizer optimizer(
      {{{params[0]}, SGD{.lr = 1}}, {{params[1]}, Adam{.lr = 4}}});
  TorchAdapter adapter(optimizer);
  torch::optim::StepLR scheduler(adapter, 2, 0.5);
  for (int step = 0; step < 3; ++step) {
    scheduler.step();
  }
  EXPECT_EQ(optimizer.lr(0), 0.5);
  EXPECT_EQ(optimizer.lr(1), 2);

  torch::serialize::OutputArchive archive;
  EXPECT_THAT([&] { adapter.save(archive); }, refuses("costep::checkpoint"));
}

}  // namespace
}  // namespace costep::testing
