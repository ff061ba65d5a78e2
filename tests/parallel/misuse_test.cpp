#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/sgd.h>

#include "costep/optim/in_backward.h"
#include "tests/parallel/support.h"

namespace costep::testing {
namespace {

TEST(Misuse, RanksWithDifferentModelsAreToldWhere) {
  on_each_backend(3, [](Group world) {
    const torch::nn::Linear layer(4, world.rank() == 2 ? 5 : 3);
    EXPECT_THAT([&] { (void)DistributedDataParallel(layer, world); },
                refuses("'weight', Float[3, 4] with strides [4, 1], but rank 2 "
                        "has the parameter 'weight', Float[5, 4]"));
  });
}

TEST(Misuse, RanksWithDifferentRatesChangeNothing) {
  on_each_backend(2, [](Group world) {
    Replica replica(world,
                    world.shares_memory() ? Mode::kFused : Mode::kSharded);
    replica.optimizer.set_lr(world.rank() == 0 ? 0.5 : 0.25);
    replica.backward(0);
    EXPECT_THAT(
        [&] { replica.optimizer.step(); },
        refuses("rank 0 has lr 0.5 in group 0, but rank 1 has lr 0.25"));
    replica.optimizer.set_lr(kRate);
    replica.optimizer.step();
    Reference reference;
    reference.train(0, 1);
    expect_reference_weights(replica, reference);
  });
}

TEST(Misuse, AnEmptyModule) {
  spawn(1, [](Group world) {
    EXPECT_THAT(
        [&] { (void)DistributedDataParallel(std::shared_ptr<Net>(), world); },
        refuses("the module is empty"));
  });
}

TEST(Misuse, UsingASealedGradient) {
  on_each_backend(2, [](Group world) {
    const auto is_sealed = ::testing::ThrowsMessage<c10::Error>(
        ::testing::HasSubstr("max_grad_norm"));
    for (const Mode mode : {Mode::kSharded, Mode::kInBackward}) {
      Replica replica(world, mode);
      const Tensors weights = replica.net->weights();
      replica.backward(0);
      EXPECT_THAT([&] { torch::optim::SGD(weights, 0.1).step(); }, is_sealed);
      EXPECT_THAT([&] { replica.net->mix.grad().mul_(0.5); }, is_sealed);
      EXPECT_THAT([&] { torch::nn::utils::clip_grad_norm_(weights, 1e-3); },
                  is_sealed);
      EXPECT_THAT([&] { torch::nn::utils::clip_grad_value_(weights, 1e-3); },
                  is_sealed);
      EXPECT_THAT(
          [&] { replica.optimizer.apply_gradients(random_like(weights)); },
          refuses("only from backward"));
      replica.optimizer.step();
      Reference reference;
      reference.train(0, 1);
      expect_reference_weights(replica, reference);
    }
  });
}

TEST(Misuse, StateLoadedOnOneRankOnly) {
  spawn(2, [](Group world) {
    Replica source(world, Mode::kAveraged);
    source.train(0, 1);
    Replica replica(world, Mode::kFused);
    if (world.rank() == 0) {
      replica.optimizer.load_state_dict(source.optimizer.state_dict());
    }
    EXPECT_THAT([&] { replica.train(0, 1); }, refuses("on every rank"));
  });
}

TEST(Misuse, LoopsThatUpdatingInBackwardWouldBreak) {
  spawn(2, [](Group world) {
    const auto after_backward =
        [&](const std::function<void(Replica&)>& misuse) {
          return [&world, misuse] {
            Replica replica(world, Mode::kInBackward);
            replica.backward(0);
            misuse(replica);
          };
        };
    EXPECT_THAT(after_backward([](Replica& replica) { replica.backward(1); }),
                refuses("no_sync()"));
    EXPECT_THAT(
        after_backward([](Replica& replica) { replica.optimizer.zero_grad(); }),
        refuses("cannot be skipped"));
    EXPECT_THAT(after_backward([](Replica& replica) {
                  replica.optimizer.step({.loss_scale = 2});
                }),
                refuses("gradient scale"));
    EXPECT_THAT(after_backward([](Replica& replica) {
                  replica.optimizer.set_lr(1);
                  replica.optimizer.step();
                }),
                refuses("set them before backward()"));
    EXPECT_THAT(
        [&] { Replica(world, Mode::kInBackward, {.max_grad_norm = 1}); },
        refuses("max_grad_norm"));
  });
}

TEST(Misuse, ParametersThatCannotBeReduced) {
  spawn(2, [](Group world) {
    Replica replica(world, Mode::kSharded);
    Optimizer foreign(random_params(), SGD{});
    Optimizer second({replica.net->mix}, SGD{});
    EXPECT_THAT(
        [&] { replica.ddp.fuse_optimizer(foreign, {.shard_gradients = true}); },
        refuses("not one that the wrapped model trains"));
    EXPECT_THAT([&] { replica.ddp.fuse_optimizer(second); },
                refuses("'mix' already belongs"));
    EXPECT_THAT([&] { apply_optimizer_in_backward(second); },
                refuses("already belongs"));
    replica.net->frozen.requires_grad_();
    EXPECT_THAT([&] { replica.net->forward(batch(0)).sum().backward(); },
                refuses("has been unfrozen"));
  });
}

TEST(Misuse, ReplicasThatPartUnderLibTorchsOptimizer) {
  spawn(2, [](Group world) {
    const auto net = std::make_shared<Net>(0);
    DistributedDataParallel ddp(net, world);
    torch::optim::AdamW optimizer(net->weights(), kRate * (1 + world.rank()));
    const auto train = [&] {
      for (int step = 0; step < 200; ++step) {
        loss_of(ddp(share_of(batch(step), world))).backward();
        optimizer.step();
        optimizer.zero_grad();
      }
    };
    EXPECT_THAT(train, refuses("the replicas differ: '"));
  });
}

TEST(Misuse, DistinctParametersInTheSameMemory) {
  spawn(1, [](Group world) {
    const auto net = std::make_shared<Net>(0);
    net->spare->weight.set_data(net->middle->weight);
    DistributedDataParallel ddp(net, world);
    Optimizer optimizer(net->weights(), SGD{});
    EXPECT_THAT(
        [&] { ddp.fuse_optimizer(optimizer, {.shard_gradients = true}); },
        refuses("share memory"));
  });
}

TEST(Misuse, ARankThatThrowsWakesTheOthers) {
  for (const Mode mode : kModes) {
    const auto job = [&] {
      spawn(3, [&](Group world) {
        Replica replica(world, mode);
        replica.train(0, world.rank() == 1 ? 1 : 2);
        throw UsageError(c10::str("rank ", world.rank(), " gave up"));
      });
    };
    EXPECT_THAT(job, refuses("rank 1 gave up"));
  }
}

}  // namespace
}  // namespace costep::testing
