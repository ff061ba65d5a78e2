// Sharded state, and parameters that live in the arena.

#include "costep/parallel/sharding/shard.h"
#include "tests/parallel/support.h"

namespace costep::testing {
namespace {

TEST(ShardedState, SavedOnThreeRanksResumesOnTwoInEveryMode) {
  OptimizerState saved;
  Tensors weights;
  on_each_backend(3, [&](Group world) {
    Replica replica(world, Mode::kFused);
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
      // As torch::load does, this moves the parameters out of the arena.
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

TEST(ShardedState, EachParameterKeepsItsStridesAndAStorageOfItsOwn) {
  spawn(2, [](Group world) {
    const Replica replica(world, Mode::kFused);
    EXPECT_EQ(replica.net->mix.strides(), Net(0).mix.strides());
    for (const at::Tensor& weight : replica.net->weights()) {
      EXPECT_EQ(weight.storage().nbytes(), weight.nbytes());
    }
  });
}

TEST(ShardedState, RanksOwnEqualSharesEvenOfTinyTensors) {
  spawn(3, [](Group world) {
    std::vector<detail::Shard> shards;
    shards.reserve(301);
    for (int i = 0; i <= 300; ++i) {
      shards.push_back(
          {.trainable = {
               "", at::randn({i == 300 ? 0 : 16 * (1 + i % 2)}), {1}}});
    }
    detail::place_shards(world, shards);
    std::int64_t owned = 0;
    for (const detail::Shard& shard : shards) {
      owned += shard.own.numel();
    }
    EXPECT_EQ(owned, 150 * 48 / 3);
  });
}

TEST(ShardedState, APeersWriteFailsAGraphThatSavedTheOldWeights) {
  spawn(2, [](Group world) {
    for (const Mode mode : {Mode::kFused, Mode::kInBackward}) {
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
