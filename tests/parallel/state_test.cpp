// Sharded state, and who owns what.

#include <torch/nn/utils/clip_grad.h>

#include "costep/parallel/sharding/partition.h"
#include "tests/parallel/support.h"

namespace costep::testing {
namespace {

TEST(ShardedState, SavedOnThreeRanksResumesOnTwoInEveryMode) {
  OptimizerState saved;
  Tensors weights;
  on_each_backend(3, [&](Group world) {
    Replica replica(world, Mode::kSharded);
    replica.train(0, 2);
    EXPECT_THAT([&] { replica.optimizer.state_dict(); },
                refuses("consolidate_state_dict()"));
    replica.optimizer.consolidate_state_dict();
    if (world.rank() == 2) {
      saved = replica.optimizer.state_dict();
      weights = clones_of(replica.net->weights());
    }
    replica.train(2, 3);
    EXPECT_THAT([&] { replica.optimizer.state_dict(); },
                refuses("consolidate_state_dict()"));
  });
  on_each_backend(2, [&](Group world) {
    Reference reference;
    reference.train(0, 4);
    for (const Mode mode : kModes) {
      Replica replica(world, mode);
      replica.optimizer.set_lr(5);
      replica.optimizer.load_state_dict(saved);
      // As torch::load does, this moves the parameters.
      for (std::size_t i = 0; i < weights.size(); ++i) {
        replica.net->weights()[i].set_data(
            weights[i].detach().clone(at::MemoryFormat::Contiguous));
      }
      replica.train(2, 4);
      expect_reference_weights(replica, reference);
    }
  });
}

TEST(ShardedState, FusingKeepsTheStateAndEndsWithTheOptimizer) {
  spawn(2, [](Group world) {
    Replica replica(world, Mode::kAveraged);
    Reference reference;
    replica.train(0, 2);
    replica.ddp.fuse_optimizer(replica.optimizer);
    replica.train(2, 4);
    replica.optimizer.consolidate_state_dict();
    const OptimizerState saved = replica.optimizer.state_dict();
    replica.optimizer = Optimizer(replica.net->weights(), AdamW{});
    replica.optimizer.load_state_dict(saved);
    replica.train(4, 6);
    reference.train(0, 6);
    expect_reference_weights(replica, reference);
  });
}

TEST(ShardedState, FusingGivesTheBitsOfAnOrdinaryStep) {
  on_each_backend(3, [](Group world) {
    const auto run = [&](Mode mode) {
      Replica replica(world, mode, {.max_grad_norm = 0.05});
      const Tensors weights = replica.net->weights();
      const void* address = replica.net->mix.const_data_ptr();
      Tensors seen;
      for (int step = 0; step < 4; ++step) {
        replica.backward(step);
        seen.push_back(replica.net->mix.grad().clone());
        torch::nn::utils::clip_grad_value_(weights, 0.02);
        torch::nn::utils::clip_grad_norm_(weights, 0.1);
        replica.optimizer.step();
        replica.optimizer.zero_grad();
        if (world.rank() == step) {
          const OptimizerState saved = replica.optimizer.state_dict();
          seen.push_back(saved.param_groups[0].params[8].at("exp_avg_sq"));
        }
      }
      EXPECT_EQ(replica.net->mix.const_data_ptr(), address);
      seen.insert(seen.end(), weights.begin(), weights.end());
      return seen;
    };
    const Tensors fused = run(Mode::kFused);
    EXPECT_TRUE(close(fused, run(Mode::kAveraged)));
  });
}

TEST(Partition, RanksOwnEqualSharesEvenOfTinyTensors) {
  detail::Partition partition(3);
  std::array<std::int64_t, 3> owned{};
  for (int i = 0; i <= 300; ++i) {
    const detail::Bounds bounds =
        partition.by_element(i == 300 ? 0 : 16 * (1 + i % 2), 16);
    for (int rank = 0; rank < 3; ++rank) {
      owned[rank] += bounds[rank + 1] - bounds[rank];
    }
  }
  EXPECT_THAT(owned, ::testing::Each(150 * 48 / 3));
}

TEST(Partition, WholeTensorsGoToTheEmptiestRank) {
  detail::Partition partition(2);
  using Costs = std::vector<std::int64_t>;
  EXPECT_EQ(partition.by_tensor(Costs{1, 9, 2, 3}), (std::vector{1, 0, 1, 1}));
  EXPECT_EQ(partition.by_tensor(Costs{2, 4}), (std::vector{0, 1}));
}

TEST(ShardedState, APeersWriteFailsAGraphThatSavedTheOldWeights) {
  spawn(2, [](Group world) {
    for (const Mode mode : {Mode::kFused, Mode::kSharded, Mode::kInBackward}) {
      Replica replica(world, mode);
      const at::Tensor x = at::ones({}, at::kDouble).requires_grad_();
      const at::Tensor stale =
          x * replica.net->gain.detach();  // one rank owns it
      replica.train(0, 1);
      EXPECT_THAT([&] { stale.backward(); },
                  ::testing::ThrowsMessage<c10::Error>(
                      ::testing::HasSubstr("inplace operation")));
    }
  });
}

}  // namespace
}  // namespace costep::testing
