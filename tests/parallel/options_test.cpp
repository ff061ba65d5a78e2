// Hooks, uneven inputs, loss scaling and ZeRO from C++, against one process.

#include <torch/nn/modules/embedding.h>

#include "costep/optim/in_backward.h"
#include "costep/parallel/grad_scaler.h"
#include "costep/parallel/zero.h"
#include "tests/parallel/support.h"

namespace costep::testing {
namespace {

TEST(Hooks, OneOfTheUsersOwnReplacesTheAveraging) {
  on_each_backend(3, [](Group world) {
    Replica replica(world, Mode::kAveraged);
    replica.ddp.register_comm_hook([](const GradBucket& bucket,
                                      const Group& channel) {
      for (std::size_t i = 0; i < bucket.parameters.size(); ++i) {
        EXPECT_EQ(bucket.gradients[i].sizes(), bucket.parameters[i].sizes());
        bucket.gradients[i].div_(channel.size());
      }
      channel.all_reduce(bucket.buffer);
    });
    EXPECT_THAT(
        [&] {
          replica.ddp.fuse_optimizer(replica.optimizer,
                                     {.shard_gradients = true});
        },
        refuses("communication hook"));
    replica.ddp.fuse_optimizer(replica.optimizer);
    replica.train(0, 3);
    Reference reference;
    reference.train(0, 3);
    expect_reference_weights(replica, reference);
  });
}

TEST(Hooks, CompressionRoundsTheGradientsOfAFusedStep) {
  on_each_backend(2, [](Group world) {
    const torch::nn::Linear layer(torch::nn::LinearOptions(40, 1).bias(false));
    layer->weight.detach().zero_();
    DistributedDataParallel ddp(layer, world);
    Optimizer optimizer(layer->parameters(), SGD{.lr = 1});
    ddp.fuse_optimizer(optimizer, {.shard_gradients = true});
    ddp.register_comm_hook(bf16_compress_hook);
    const at::Tensor rows = at::arange(80, at::kFloat).sin().view({2, 40});
    ddp(rows[world.rank()]).sum().backward();
    optimizer.step();
    const auto rounded = [](const at::Tensor& x) {
      return x.to(at::kBFloat16).to(at::kFloat);
    };
    EXPECT_TRUE(close({-layer->weight[0]}, {rounded(rounded(rows).mean(0))}));
  });
}

TEST(Sparse, AnEmbeddingUnderAFusedSparseAdam) {
  on_each_backend(2, [](Group world) {
    const auto options = torch::nn::EmbeddingOptions(9, 3).sparse(true);
    torch::nn::Embedding table(options), expected(options);
    DistributedDataParallel ddp(table, world);
    expected->weight.detach().copy_(table->weight);
    Optimizer optimizer(table->parameters(), SparseAdam{.lr = 0.1});
    Optimizer alone(expected->parameters(), SparseAdam{.lr = 0.1});
    ddp.fuse_optimizer(optimizer);
    for (int step = 0; step < 3; ++step) {
      const at::Tensor rows = at::arange(4).mul(step + 1).remainder(9);
      loss_of(ddp(share_of(rows, world))).backward();
      loss_of(expected(rows)).backward();
      for (Optimizer* each : {&optimizer, &alone}) {
        each->step();
        each->zero_grad();
      }
    }
    EXPECT_TRUE(close({table->weight}, {expected->weight}, 1e-6));
  });
}

TEST(Join, IdleRanksKeepUpWithTheRateAndTheirShards) {
  on_each_backend(3, [](Group world) {
    Reference reference;
    for (int step = 0; step < 4; ++step) {
      reference.optimizer.param_groups()[0].options().set_lr(kRate * step);
      loss_of(reference.net.forward(batch(step).slice(0, step < 2 ? 4 : 8)))
          .backward();
      reference.step();
    }
    for (const Mode mode : kModes) {
      Replica replica(world, mode);
      replica.ddp.join(
          [&] {
            for (int step = 0; step < 2 * world.rank(); ++step) {
              replica.optimizer.set_lr(kRate * step);
              replica.train(step, step + 1);
            }
          },
          {.divide_by_initial_world_size = false});
      expect_reference_weights(replica, reference);
    }
  });
}

TEST(Join, IdleRanksKeepTheirShardsOfAZeroRedundancyOptimizer) {
  const auto clip_gradients = [](const Net& net) {
    for (const at::Tensor& weight : net.weights()) {
      if (weight.grad().defined()) {
        weight.grad().clamp_(-0.01, 0.01);
      }
    }
  };
  on_each_backend(3, [&](Group world) {
    Reference reference;
    for (int step = 0; step < 4; ++step) {
      reference.optimizer.param_groups()[0].options().set_lr(kRate * step);
      loss_of(reference.net.forward(batch(step).slice(0, step < 2 ? 4 : 8)))
          .backward();
      clip_gradients(reference.net);
      reference.step();
    }
    Replica replica(world, Mode::kAveraged);
    ZeroRedundancyOptimizer zero(replica.net->weights(), world, AdamW{});
    replica.ddp.join(
        [&] {
          for (int step = 0; step < 2 * world.rank(); ++step) {
            zero.set_lr(kRate * step);
            replica.backward(step);
            clip_gradients(*replica.net);
            zero.step();
            zero.zero_grad();
          }
        },
        {.divide_by_initial_world_size = false, .optimizers = {&zero}});
    expect_reference_weights(replica, reference);
  });
}

TEST(Join, IdleRanksGetSparseGradients) {
  spawn(2, [](Group world) {
    torch::nn::Embedding table(torch::nn::EmbeddingOptions(5, 2).sparse(true));
    DistributedDataParallel ddp(table, world);
    const at::Tensor expected = table->weight.detach().clone();
    expected.slice(0, 1, 3).sub_(0.5);
    // The first parameter leads to no wrapper.
    const Tensors params{at::ones({3}).requires_grad_(), table->weight};
    ZeroRedundancyOptimizer zero(params, ddp.group(), SGD{.lr = 1});
    ddp.join(
        [&] {
          if (world.rank() == 1) {
            ddp.forward(at::arange(1, 3)).sum().backward();
            zero.step();
          }
        },
        {.optimizers = {&zero}});
    EXPECT_TRUE(table->weight.equal(expected));
  });
}

TEST(Join, RefusesAZeroRedundancyOptimizerThatItCannotShadow) {
  spawn(2, [](Group world) {
    Replica replica(world, Mode::kAveraged);
    const auto expect_refusal = [&](auto zero) {
      const auto loop = [&] {
        for (int step = 0; step <= world.rank(); ++step) {
          replica.backward(step);
          zero.step();
          zero.zero_grad(false);
        }
      };
      EXPECT_THAT([&] { replica.ddp.join(loop); },
                  refuses("JoinOptions::optimizers"));
    };
    const Tensors weights = replica.net->weights();
    expect_refusal(ZeroRedundancyOptimizer(weights, world, AdamW{}));
    expect_refusal(
        ZeroRedundancyOptimizer<torch::optim::AdamW>(weights, world));
  });
}

TEST(Join, CanThrowOnEveryRank) {
  spawn(2, [](Group world) {
    Replica replica(world, Mode::kFused);
    const auto loop = [&] { replica.train(0, 1 + world.rank()); };
    EXPECT_THAT(
        [&] { replica.ddp.join(loop, {.throw_on_early_termination = true}); },
        refuses("run out of inputs"));
    replica.train(1, 2);
    Reference reference;
    reference.train(0, 2);
    expect_reference_weights(replica, reference);
  });
}

TEST(Scaler, BacksOffAndGrowsAlikeOnAllRanks) {
  on_each_backend(2, [](Group world) {
    Reference reference;
    reference.train(1, 3);
    for (const Mode mode : {Mode::kAveraged, Mode::kFused, Mode::kSharded}) {
      Replica replica(world, mode);
      GradScaler scaler({.init_scale = 64, .growth_interval = 2});
      EXPECT_THAT([&] { scaler.update(); }, refuses("follow step()"));
      for (int step = 0; const double scale : {32, 32, 64}) {
        const double factor = step == 0 && world.rank() == 1 ? INFINITY : 1;
        const at::Tensor output = replica.ddp(share_of(batch(step), world));
        scaler.scale(loss_of(output) * factor).backward();
        EXPECT_EQ(scaler.step(replica.optimizer).skipped, step++ == 0);
        scaler.update();
        replica.optimizer.zero_grad();
        GradScaler resumed;
        resumed.load_state_dict(scaler.state_dict());
        scaler = resumed;
        EXPECT_EQ(scaler.get_scale(), scale);
      }
      expect_reference_weights(replica, reference);
    }
  });
}

TEST(Marked, ParametersUpdateAfterTheReduction) {
  on_each_backend(2, [](Group world) {
    const auto net = std::make_shared<Net>(world.rank());
    Optimizer optimizer(net->weights(), AdamW{.lr = kRate});
    apply_optimizer_in_backward(optimizer);
    DistributedDataParallel ddp(net, world, {.bucket_cap_mb = 0.002});
    for (int step = 0; step < 3; ++step) {
      loss_of(ddp(share_of(batch(step), world))).backward();
    }
    Reference reference;
    reference.train(0, 3);
    EXPECT_TRUE(close(net->weights(), reference.net.weights(), 1e-10));
  });
}

TEST(Zero, ByElementAndByTensor) {
  on_each_backend(3, [](Group world) {
    Reference reference;
    reference.train(0, 3);
    const auto check = [&](Replica& replica, auto& zero) {
      for (int step = 0; step < 3; ++step) {
        replica.backward(step);
        zero.step();
        zero.zero_grad();
      }
      expect_reference_weights(replica, reference);
    };
    Replica first(world, Mode::kAveraged);
    Tensors weights = first.net->weights();
    weights.erase(weights.begin());
    ZeroRedundancyOptimizer even(weights, world, AdamW{.lr = kRate});
    EXPECT_THAT([&] { even.add_param_group({weights, SGD{}}); },
                refuses("duplicate"));
    even.add_param_group({{first.net->first->weight}, AdamW{.lr = kRate}});
    check(first, even);
    EXPECT_THAT([&] { even.state_dict(); }, refuses("consolidate"));

    Replica second(world, Mode::kAveraged);
    ZeroRedundancyOptimizer<torch::optim::AdamW> whole(second.net->weights(),
                                                       world, kRate);
    check(second, whole);
    EXPECT_LT(whole.optim().state().size(), weights.size());
  });
}

}  // namespace
}  // namespace costep::testing
