// The C++ interface, and what needs ranks on several hosts. The Python tests
// compare the same code with PyTorch.

#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>
#include <gmock/gmock.h>
#include <torch/optim/sgd.h>

#include <future>

#include "costep/averaging/compression.h"
#include "costep/averaging/diloco.h"
#include "costep/averaging/hook.h"
#include "costep/averaging/optimizer.h"
#include "costep/averaging/sparse_code.h"
#include "tests/ranks.h"

namespace costep::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr std::int64_t kLength = 1500;

at::Tensor new_weight() {
  return at::zeros({kLength}, at::kDouble).requires_grad_();
}

at::Tensor gradient_of(int step, int rank) {
  return at::arange(kLength, at::kDouble)
      .add(1e3 * step + 77 * rank)
      .pow(2)
      .sin();
}

at::Tensor mean_gradient(int step, int size) {
  at::Tensor sum = at::zeros({kLength}, at::kDouble);
  for (int rank = 0; rank < size; ++rank) {
    sum += gradient_of(step, rank);
  }
  return sum / size;
}

double distance(const at::Tensor& a, const at::Tensor& b) {
  return a.sub(b).abs().max().item<double>();
}

void take_step(PostLocalSGDOptimizer& optimizer, int step) {
  optimizer.parameters()[0].mutable_grad() =
      gradient_of(step, optimizer.averager().group().rank());
  optimizer.step();
  optimizer.zero_grad();
}

/// Under SGD at rate 1, the weights are minus the gradients: their means up to
/// the last averaging, and this rank's own since.
void expect_averagings(PostLocalSGDOptimizer& optimizer,
                       const std::set<int>& steps) {
  const Group& world = optimizer.averager().group();
  at::Tensor mean = at::zeros({kLength}, at::kDouble);
  at::Tensor own = mean;
  for (int step = 0; step < 9; ++step) {
    take_step(optimizer, step);
    mean = mean - mean_gradient(step, world.size());
    own = steps.contains(step) ? mean : own - gradient_of(step, world.rank());
    EXPECT_LT(distance(optimizer.parameters()[0], own), 1e-12) << step;
  }
  optimizer.synchronize();
  EXPECT_LT(distance(optimizer.parameters()[0], mean), 1e-12);
}

class OnEachBackend : public ::testing::TestWithParam<Ranks> {};

TEST_P(OnEachBackend, AveragesOnSchedule) {
  run_ranks(GetParam(), 4, [](Group world) {
    for (const auto& averager : std::vector<std::shared_ptr<ModelAverager>>{
             std::make_shared<PeriodicModelAverager>(3, 3, world),
             std::make_shared<HierarchicalModelAverager>(
                 HierarchicalModelAverager::SizeByPeriod{{1, 1}, {3, 4}}, 1,
                 world),
             std::make_shared<DiLoCoAverager>(
                 3, 3, world, DiLoCoOptions{.outer = SGD{.lr = 1}})}) {
      Optimizer inner({new_weight()}, SGD{.lr = 1});
      PostLocalSGDOptimizer optimizer(inner, averager);
      expect_averagings(optimizer, {3, 6});
    }
  });
}

// Four tiered ranks take their hosts' means first; three cannot.
TEST_P(OnEachBackend, CompressionKeepsWhatItRoundsAway) {
  for (const int size : {3, 4}) {
    run_ranks(GetParam(), size, [&](Group world) {
      for (const auto kind :
           {Compression::kBFloat16, Compression::kInt8, Compression::kSparse}) {
        const detail::CompressedMean mean(
            world, {.compression = kind, .error_decay = 1});
        const std::int64_t padding = mean.padded(kLength) - kLength;
        const at::Tensor values =
            at::constant_pad_nd(gradient_of(0, world.rank()), {0, padding});
        const at::Tensor residual = values.clone();
        mean.run(values, residual);
        world.all_reduce(residual, ReduceOp::kAvg);
        const at::Tensor exact =
            at::constant_pad_nd(mean_gradient(0, size), {0, padding});
        EXPECT_LT(distance(values + residual, exact), 1e-12);
        EXPECT_GT(distance(values, exact), 1e-4);
        EXPECT_LT(distance(values, exact),
                  kind == Compression::kSparse ? 1.5 : 1.0 / 127);
        const at::Tensor first = values.clone();
        world.broadcast(first, 0);
        EXPECT_TRUE(values.equal(first));
      }
    });
  }
}

TEST_P(OnEachBackend, GradientsStayOnTheHostAfterTheWarmUp) {
  run_ranks(GetParam(), 4, [](Group world) {
    const CommHook hook = post_localSGD_hook(
        std::make_shared<PostLocalSGDState>(world, Group(), 2));
    const double of_host =
        GetParam() == Ranks::kTiered ? 1 + world.rank() % 2 : 1.5;
    for (const double expected : {1.5, 1.5, of_host, of_host}) {
      for (const bool is_last : {false, true}) {
        const at::Tensor buffer = at::zeros({1}).add_(world.rank());
        hook({.is_last = is_last, .buffer = buffer}, world);
        EXPECT_EQ(buffer.item<double>(), expected);
      }
    }
  });
}

TEST_P(OnEachBackend, TheHookLeavesTheCallersSubgroupFree) {
  run_ranks(GetParam(), 4, [](Group world) {
    const Group pair = world.split(world.rank() / 2);
    const CommHook hook =
        post_localSGD_hook(std::make_shared<PostLocalSGDState>(world, pair, 0));
    std::promise<void> ended;
    const Work busy = pair.async([&](const Group& /*group*/) {
      EXPECT_EQ(ended.get_future().wait_for(std::chrono::seconds(20)),
                std::future_status::ready);
    });
    const at::Tensor buffer = at::zeros({1}).add_(world.rank());
    hook({.is_last = true, .buffer = buffer}, world);
    EXPECT_EQ(buffer.item<double>(), world.rank() < 2 ? 0.5 : 2.5);
    ended.set_value();
    busy.wait();
  });
}

INSTANTIATE_TEST_SUITE_P(, OnEachBackend, ::testing::ValuesIn(all_kinds()),
                         [](const auto& info) { return name_of(info.param); });

class OnSquares final : public ModelAverager {
 public:
  explicit OnSquares(const Group& group) : ModelAverager(group) {}
  bool is_due() const override { return steps() == 1 || steps() == 4; }
};

TEST(PostLocalSGDOptimizer, TakesALibTorchOptimizerAndTheUsersSchedule) {
  spawn(2, [](Group world) {
    torch::optim::SGD inner({new_weight()}, 1.0);
    PostLocalSGDOptimizer optimizer(inner, std::make_shared<OnSquares>(world));
    expect_averagings(optimizer, {1, 4});
    EXPECT_THAT([&] { optimizer.step({.loss_scale = 2}); },
                ThrowsMessage<UsageError>(HasSubstr("not one of LibTorch's")));
    EXPECT_EQ(optimizer.averager().steps(), 9);
  });
}

TEST(PostLocalSGDOptimizer, KeepsItsInnerOptimizerAlive) {
  spawn(2, [](Group world) {
    const auto make = [&] {
      Optimizer inner({new_weight()}, SGD{.lr = 0.5});
      return PostLocalSGDOptimizer(inner, std::make_shared<OnSquares>(world));
    };
    PostLocalSGDOptimizer optimizer = make();
    optimizer.optim().set_lr(1);
    expect_averagings(optimizer, {1, 4});
  });
}

TEST(PostLocalSGDOptimizer, ASkippedStepStillJoinsTheAveraging) {
  spawn(2, [](Group world) {
    const at::Tensor weight = new_weight();
    Optimizer inner({weight}, SGD{.lr = 1});
    PostLocalSGDOptimizer optimizer(
        inner, std::make_shared<PeriodicModelAverager>(2, 0, world));
    weight.mutable_grad() = gradient_of(0, 0) / world.rank();
    EXPECT_EQ(optimizer.step({.loss_scale = 4}).skipped, world.rank() == 0);
    EXPECT_EQ(distance(weight, gradient_of(0, 0) / -8), 0);
  });
}

TEST(PostLocalSGDOptimizer, AveragesBuffersAndMoments) {
  spawn(3, [](Group world) {
    const at::Tensor buffer = gradient_of(5, world.rank());
    Optimizer inner({new_weight()}, Adam{.betas = {0.5, 0.5}});
    PostLocalSGDOptimizer optimizer(
        inner, std::make_shared<PeriodicModelAverager>(2, 0, world),
        {.buffers = {buffer}, .average_state = true});
    take_step(optimizer, 0);
    const NamedTensors state = inner.state_dict().param_groups[0].params[0];
    EXPECT_LT(distance(buffer, mean_gradient(5, 3)), 1e-12);
    EXPECT_LT(distance(state.at("exp_avg"), mean_gradient(0, 3) / 2), 1e-12);
  });
}

TEST(PostLocalSGDOptimizer, MasterWeightsKeepStepsThatRoundingHides) {
  spawn(2, [](Group world) {
    const at::Tensor weight = at::full({1}, 1, at::kBFloat16).requires_grad_();
    Optimizer inner({weight}, SGD{.lr = 1.0 / 4096}, {.master_weights = true});
    PostLocalSGDOptimizer optimizer(
        inner, std::make_shared<PeriodicModelAverager>(4, 0, world));
    weight.mutable_grad() = at::full({1}, 3 - 4 * world.rank(), at::kBFloat16);
    for (int step = 0; step < 128; ++step) {
      optimizer.step();
    }
    optimizer.synchronize();
    EXPECT_EQ(weight.item<double>(), 1 - 128.0 / 4096);
  });
}

TEST(HierarchicalModelAverager, ASubclassAveragesAllRanksOffTheSchedule) {
  struct AlsoAtTwo final : HierarchicalModelAverager {
    using HierarchicalModelAverager::HierarchicalModelAverager;
    bool is_due() const override {
      return steps() == 2 || HierarchicalModelAverager::is_due();
    }
  };
  spawn(2, [](Group world) {
    Optimizer inner({new_weight()}, SGD{.lr = 1});
    PostLocalSGDOptimizer optimizer(
        inner,
        std::make_shared<AlsoAtTwo>(AlsoAtTwo::SizeByPeriod{{5, 2}}, 0, world));
    expect_averagings(optimizer, {0, 2, 5});
  });
}

/// Step 4 starts an exchange, which step 6 applies.
struct StreamingRun {
  explicit StreamingRun(const Group& world)
      : optimizer(
            inner,
            std::make_shared<DiLoCoAverager>(
                4, 0, world,
                DiLoCoOptions{.delay = 2, .compression = Compression::kInt8})) {
  }

  at::Tensor train(int first, int end) {
    for (int step = first; step < end; ++step) {
      take_step(optimizer, step);
    }
    return weight;
  }

  at::Tensor weight = new_weight();
  Optimizer inner{{weight}, AdamW{.lr = 0.1}};
  PostLocalSGDOptimizer optimizer;
};

TEST(PostLocalSGDOptimizer, ResumesWithAnExchangeInFlight) {
  spawn(2, [](Group world) {
    StreamingRun run(world);
    StreamingRun resumed(world);
    resumed.weight.detach().copy_(run.train(0, 5).detach());
    resumed.optimizer.load_state_dict(run.optimizer.state_dict());
    const at::Tensor expected = run.train(5, 13);
    EXPECT_TRUE(resumed.train(5, 13).equal(expected));
  });
}

TEST(SparseCode, AValueAndItsPlaceTakeNineBits) {
  const at::Tensor chunks = at::arange(3 * 4096.0).sin().view({3, -1});
  EXPECT_EQ(detail::SparseCode(1.0 / 32).encode(chunks).nbytes(),
            3 * (128 * 9 / 8 + 4));
}

}  // namespace
}  // namespace costep::testing
