// Training on several ranks, against one process on the whole batch.

#include <torch/csrc/autograd/custom_function.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/utils/clip_grad.h>

#include "examples/lion.h"
#include "tests/parallel/support.h"

namespace costep::testing {
namespace {

void train_in_every_mode(const Group& world) {
  Reference reference;
  reference.train(0, 5);
  for (const Mode mode : kModes) {
    Replica replica(world, mode);
    replica.train(0, 5);
    expect_reference_weights(replica, reference);
  }
}

TEST(Training, ThreadsMatchOneProcess) {
  for (int size = 1; size <= 4; ++size) {
    on_each_backend(size, train_in_every_mode);
  }
}

// test_processes.py runs this one on several processes.
TEST(Training, LaunchedRanksMatchOneProcess) {
  train_in_every_mode(Group::from_env());
}

TEST(Training, BackwardLeavesTheAverageInGrad) {
  on_each_backend(3, [](Group world) {
    Replica replica(world, Mode::kAveraged);
    Reference reference;
    for (int step = 0; step < 2; ++step) {  // the second adds to the first
      replica.backward(step);
      reference.backward(step);
    }
    EXPECT_TRUE(close({replica.net->mix.grad(), replica.net->gain.grad()},
                      {reference.net.mix.grad(), reference.net.gain.grad()},
                      1e-12));
    EXPECT_EQ(replica.net->mix.grad().strides(), replica.net->mix.strides());
  });
}

TEST(Training, ALayerThatSomeRanksOrAllLeaveUnused) {
  on_each_backend(3, [](Group world) {
    const auto used = [](int step, int rank) {
      return step % 2 == 1 && rank == step % 3;
    };
    Reference reference;
    for (int step = 0; step < 5; ++step) {
      for (int rank = 0; rank < 3; ++rank) {
        (loss_of(reference.net.forward(batch(step).chunk(3)[rank],
                                       used(step, rank))) /
         3)
            .backward();
      }
      reference.step();
    }
    for (const Mode mode : kModes) {
      Replica replica(world, mode);
      for (int step = 0; step < 5; ++step) {
        replica.backward(step, used(step, world.rank()));
        replica.optimizer.step();
        replica.optimizer.zero_grad();
      }
      expect_reference_weights(replica, reference);
    }
  });
}

TEST(Training, EightMicroBatchesMakeOneUpdate) {
  on_each_backend(2, [](Group world) {
    Reference reference;
    for (int step = 0; step < 16; ++step) {
      reference.backward(step);
      if (step % 8 == 7) {
        reference.step();
      }
    }
    for (const Mode mode : kModes) {
      Replica replica(world, mode);
      for (int last = 7; last < 16; last += 8) {
        for (int step = last - 7; step < last; ++step) {
          const auto guard = replica.ddp.no_sync();
          replica.backward(step);
        }
        replica.train(last, last + 1);
      }
      expect_reference_weights(replica, reference);
    }
  });
}

TEST(Training, AShardedStepAccumulatesSkipsAndFlushes) {
  on_each_backend(2, [](Group world) {
    Replica replica(world, Mode::kSharded);
    Reference reference;
    replica.backward(9);
    replica.optimizer.zero_grad(/*set_to_none=*/false);
    replica.backward(0);
    replica.train(1, 2);
    reference.backward(0);
    reference.train(1, 2);
    {
      const auto guard = replica.ddp.no_sync();
      replica.train(2, 3);
    }
    reference.train(2, 3);
    replica.optimizer.step();  // without gradients
    expect_reference_weights(replica, reference);
  });
}

TEST(Training, ClipsByTheGlobalNormAndAgreesOnOverflow) {
  on_each_backend(3, [](Group world) {
    Replica replica(world, Mode::kSharded, {.max_grad_norm = 0.05});
    Reference reference;
    const auto scaled_step = [&](int step, double factor) {
      (loss_of(replica.ddp(share_of(batch(step), world))) * factor).backward();
      const StepResult result = replica.optimizer.step({.loss_scale = 64});
      replica.optimizer.zero_grad();
      return result;
    };
    EXPECT_TRUE(scaled_step(0, world.rank() == 1 ? INFINITY : 64).skipped);
    for (int step = 0; step < 3; ++step) {
      reference.backward(step);
      EXPECT_NEAR(
          *scaled_step(step, 64).grad_norm,
          torch::nn::utils::clip_grad_norm_(reference.net.weights(), 0.05),
          1e-12);
      reference.step();
    }
    expect_reference_weights(replica, reference);
  });
}

TEST(Training, SeveralOptimizersAndARuleOfOnesOwn) {
  on_each_backend(2, [](Group world) {
    const auto train = [](Net& net, const auto& fuse, const auto& output) {
      Optimizer early({net.first->weight, net.mix}, Lion{.lr = kRate});
      Optimizer late(
          {{{net.last->weight}, NAdam{}},
           {{net.gain}, SGD{.lr = 0.1, .momentum = 0.5, .dampening = 0.3}}});
      Optimizer plain({net.middle->weight}, Adagrad{});
      fuse(early, late);
      for (int step = 0; step < 4; ++step) {
        loss_of(output(step)).backward();
        for (Optimizer* optimizer : {&late, &early, &plain}) {
          optimizer->step();
          optimizer->zero_grad();
          optimizer->set_lr(0.01 * (step + 2));
        }
      }
    };
    Reference reference;
    train(
        reference.net, [](Optimizer&, Optimizer&) {},
        [&](int step) { return reference.net.forward(batch(step)); });
    Replica replica(world, Mode::kAveraged);
    train(
        *replica.net,
        [&](Optimizer& early, Optimizer& late) {
          replica.ddp.fuse_optimizer(early, {.in_backward = true});
          replica.ddp.fuse_optimizer(late);
        },
        [&](int step) { return replica.ddp(share_of(batch(step), world)); });
    expect_reference_weights(replica, reference);
  });
}

TEST(Training, HalfPrecisionReplicasStayIdentical) {
  on_each_backend(3, [](Group world) {
    Reference reference;
    reference.train(0, 2);
    for (const Mode mode : kModes) {
      Replica replica(world, mode, {.master_weights = true}, at::kBFloat16);
      for (std::size_t i = 0; const at::Tensor& weight : Net(0).weights()) {
        replica.net->weights()[i++].detach().copy_(weight);
      }
      const at::Tensor before = replica.net->last->bias.to(at::kDouble);
      replica.train(0, 2);
      const at::Tensor moved = replica.net->last->bias - before;
      EXPECT_TRUE(close({moved}, {reference.net.last->bias - Net(0).last->bias},
                        kRate / 2));
      expect_identical_replicas(replica.net->weights(), world);
    }
  });
}

TEST(Training, BuffersFollowRankZeroAndOneRankCanEvaluate) {
  on_each_backend(2, [](Group world) {
    torch::nn::BatchNorm1d norm(6);
    DistributedDataParallel ddp(norm, world);
    loss_of(ddp(share_of(batch(0, at::kFloat), world))).backward();
    norm->eval();
    if (world.rank() == 0) {
      const c10::NoGradGuard no_grad;
      ddp(batch(1, at::kFloat));
    }
    ddp(batch(1, at::kFloat));
    EXPECT_TRUE(close({norm->running_mean},
                      {0.1 * batch(0, at::kFloat).chunk(2)[0].mean(0)}, 1e-6));
  });
}

/// Reentrant checkpointing of one layer.
struct Recomputed : torch::autograd::Function<Recomputed> {
  using Context = torch::autograd::AutogradContext;

  static at::Tensor forward(Context* context, const at::Tensor& x,
                            torch::nn::LinearImpl* layer) {
    context->save_for_backward({x});
    context->saved_data["layer"] = reinterpret_cast<std::int64_t>(layer);
    return layer->forward(x).tanh();
  }

  static Tensors backward(Context* context, Tensors grads) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    auto* layer = reinterpret_cast<torch::nn::LinearImpl*>(
        context->saved_data["layer"].toInt());
    const c10::AutoGradMode enable_grad(true);
    const at::Tensor x =
        context->get_saved_variables()[0].detach().requires_grad_();
    layer->forward(x).tanh().backward(grads[0]);
    return {x.grad(), {}};
  }
};

at::Tensor checkpointed_loss(Net& net, const at::Tensor& x, bool shared) {
  const at::Tensor hidden =
      Recomputed::apply(net.first(x), (shared ? net.last : net.middle).get());
  return loss_of(Recomputed::apply(
      shared ? hidden.repeat({1, 6}).slice(1, 0, 17) : hidden, net.last.get()));
}

class Reentrant : public ::testing::TestWithParam<bool> {};
INSTANTIATE_TEST_SUITE_P(Training, Reentrant, ::testing::Bool());

TEST_P(Reentrant, CheckpointingIsOnePassEvenIfItSharesAWeight) {
  on_each_backend(2, [shared = GetParam()](Group world) {
    for (const Mode mode : kModes) {
      Replica replica(world, mode);
      Reference reference;
      for (int step = 0; step < 3; ++step) {
        checkpointed_loss(*replica.net, share_of(batch(step), world), shared)
            .backward();
        replica.optimizer.step();
        replica.optimizer.zero_grad();
        checkpointed_loss(reference.net, batch(step), shared).backward();
        reference.step();
      }
      expect_reference_weights(replica, reference);
    }
  });
}

TEST(Training, ASharedWeightThatWasAlreadySentRaises) {
  spawn(2, [](Group world) {
    const auto net = std::make_shared<Net>(0);
    DistributedDataParallel ddp(net, world, {.bucket_cap_mb = 1e-6});
    checkpointed_loss(*net, batch(0), false).backward();
    EXPECT_THAT([&] { checkpointed_loss(*net, batch(0), true).backward(); },
                refuses("second gradient"));
    // It has failed on every rank, so training can go on.
    net->zero_grad();
    const auto alone = std::make_shared<Net>(0);
    checkpointed_loss(*net, share_of(batch(1), world), false).backward();
    checkpointed_loss(*alone, batch(1), false).backward();
    EXPECT_TRUE(net->last->bias.grad().allclose(alone->last->bias.grad()));
  });
}

}  // namespace
}  // namespace costep::testing
