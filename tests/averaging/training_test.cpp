// Whole runs from C++: the one-call set-up, and checkpoints.

#include <gmock/gmock.h>

#include <filesystem>

#include "costep/averaging/diloco.h"
#include "costep/averaging/post_local_sgd.h"
#include "costep/checkpoint/checkpoint.h"
#include "tests/parallel/support.h"

namespace costep::testing {
namespace {

at::Tensor flat_weights(const Net& net) {
  Tensors flat;
  for (const at::Tensor& weight : net.weights()) {
    flat.push_back(weight.detach().flatten());
  }
  return at::cat(flat);
}

/// Synchronous for two steps, and then each rank on its own.
struct LocalRun {
  LocalRun(const std::shared_ptr<ModelAverager>& averager, std::uint64_t seed)
      : net(std::make_shared<Net>(seed)),
        ddp(net, averager->group(), {.bucket_cap_mb = 0.002}),
        inner(net->weights(), AdamW{.lr = 0.01}),
        optimizer(post_local_sgd(ddp, inner, averager,
                                 {.post_local_gradient_allreduce = false})) {}

  at::Tensor train(int first, int end) {
    for (int step = first; step < end; ++step) {
      const Group& world = optimizer.averager().group();
      loss_of(ddp(share_of(batch(step), world))).backward();
      optimizer.step();
      optimizer.zero_grad();
    }
    return flat_weights(*net);
  }

  checkpoint::State state() {
    return {{"model", ddp}, {"optimizer", optimizer}};
  }

  std::shared_ptr<Net> net;
  DistributedDataParallel<std::shared_ptr<Net>> ddp;
  Optimizer inner;
  PostLocalSGDOptimizer optimizer;
};

std::shared_ptr<ModelAverager> new_averager(bool streams, const Group& world) {
  if (!streams) {
    return std::make_shared<PeriodicModelAverager>(4, 2, world);
  }
  return std::make_shared<DiLoCoAverager>(
      4, 2, world,
      DiLoCoOptions{
          .fragments = 2, .delay = 3, .compression = Compression::kInt8});
}

class LocalTraining : public ::testing::Test {
 protected:
  ~LocalTraining() override { std::filesystem::remove_all(path); }

  const std::filesystem::path path =
      std::filesystem::temp_directory_path() /
      ("costep-averaging-" + std::to_string(getpid()));
};

TEST_F(LocalTraining, MatchesReplicasInOneThread) {
  std::vector<std::shared_ptr<Net>> nets;
  std::vector<torch::optim::AdamW> optimizers;
  optimizers.reserve(3);
  for (int rank = 0; rank < 3; ++rank) {
    nets.push_back(std::make_shared<Net>(0));
    optimizers.emplace_back(nets[rank]->weights(), 0.01);
  }
  for (int step = 0; step < 9; ++step) {
    for (int rank = 0; rank < 3; ++rank) {
      const at::Tensor x = step < 2 ? batch(step) : batch(step).chunk(3)[rank];
      optimizers[rank].zero_grad();
      loss_of(nets[rank]->forward(x)).backward();
      optimizers[rank].step();
    }
    for (std::size_t i = 0; step % 4 == 2 && i < nets[0]->weights().size();
         ++i) {
      const auto of = [&](int rank) {
        return nets[rank]->weights()[i].detach();
      };
      const at::Tensor mean = (of(0) + of(1) + of(2)) / 3;
      for (int rank = 0; rank < 3; ++rank) {
        of(rank).copy_(mean);
      }
    }
  }
  spawn(3, [&](Group world) {
    LocalRun run(new_averager(false, world), 0);
    EXPECT_TRUE(
        run.train(0, 9).allclose(flat_weights(*nets[world.rank()]), 0, 1e-10));
  });
}

TEST_F(LocalTraining, ACheckpointResumesExactly) {
  spawn(3, [&](Group world) {
    for (const bool streams : {false, true}) {
      LocalRun run(new_averager(streams, world), 0);
      run.train(0, 9);
      checkpoint::save(run.state(), path, world);
      const at::Tensor expected = run.train(9, 16);
      LocalRun resumed(new_averager(streams, world), 1);
      checkpoint::load(resumed.state(), path, world);
      EXPECT_TRUE(resumed.train(9, 16).equal(expected));
    }
  });
}

TEST_F(LocalTraining, ACheckpointHoldsALibTorchOptimizer) {
  spawn(2, [&](Group world) {
    std::array<at::Tensor, 2> ends;
    for (const int first : {0, 5}) {
      const auto net = std::make_shared<Net>(first);
      torch::optim::AdamW inner(net->weights(), 0.01);
      PostLocalSGDOptimizer optimizer(inner, new_averager(true, world));
      const checkpoint::State state{{"model", net}, {"optimizer", optimizer}};
      for (int step = first; step < 12; ++step) {
        if (step == 5) {
          first == 0 ? checkpoint::save(state, path, world)
                     : checkpoint::load(state, path, world);
        }
        loss_of(net->forward(share_of(batch(step), world))).backward();
        optimizer.step();
        optimizer.zero_grad();
      }
      ends.at(first / 5) = flat_weights(*net);
    }
    EXPECT_TRUE(ends[0].equal(ends[1]));
  });
}

TEST_F(LocalTraining, FewerRanksResumeFromTheMean) {
  std::array<at::Tensor, 3> saved;
  spawn(3, [&](Group world) {
    LocalRun run(new_averager(true, world), 0);
    saved.at(world.rank()) = run.train(0, 9);
    checkpoint::save(run.state(), path, world);
  });
  spawn(2, [&](Group world) {
    LocalRun run(new_averager(true, world), 1);
    checkpoint::load(run.state(), path, world);
    EXPECT_TRUE(flat_weights(*run.net).allclose(
        (saved[0] + saved[1] + saved[2]) / 3, 0, 1e-12));
    EXPECT_TRUE(run.train(9, 16).isfinite().all().item<bool>());
    EXPECT_EQ(run.optimizer.averager().steps(), 16);
  });
}

TEST_F(LocalTraining, RefusesAnOptimizerOfPartOfTheModel) {
  spawn(2, [](Group world) {
    DistributedDataParallel ddp(std::make_shared<Net>(0), world);
    Optimizer inner({ddp.module()->weights()[0]}, SGD{});
    EXPECT_THAT(
        [&] { return post_local_sgd(ddp, inner, new_averager(false, world)); },
        ::testing::ThrowsMessage<UsageError>(
            ::testing::HasSubstr("nothing would average it")));
  });
}

TEST_F(LocalTraining, RefusesShardedGradientsAndASecondWarmUp) {
  using ::testing::HasSubstr;
  using ::testing::ThrowsMessage;
  spawn(2, [](Group world) {
    const auto averager = new_averager(false, world);
    DistributedDataParallel ddp(std::make_shared<Net>(0), world);
    Optimizer inner(ddp.module()->weights(), SGD{});
    ddp.fuse_optimizer(inner, {.shard_gradients = true});
    EXPECT_THAT([&] { return post_local_sgd(ddp, inner, averager); },
                ThrowsMessage<UsageError>(HasSubstr("its whole model")));
    PostLocalSGDState state(world, Group(), 5);
    EXPECT_THAT([&] { state.follow(averager); },
                ThrowsMessage<UsageError>(HasSubstr("warmup_steps is 2")));
  });
}

}  // namespace
}  // namespace costep::testing
