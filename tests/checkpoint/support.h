#pragma once

#include <ATen/ops/arange.h>
#include <gmock/gmock.h>
#include <torch/nn/modules/linear.h>

#include <filesystem>

#include "costep/checkpoint/checkpoint.h"
#include "costep/comm/spawn.h"
#include "costep/optim/lr_scheduler.h"
#include "costep/parallel/data_parallel.h"
#include "tests/scratch.h"

namespace costep::testing {

inline auto is_refused(const char* cause) {
  return ::testing::ThrowsMessage<checkpoint::CheckpointError>(
      ::testing::HasSubstr(cause));
}

/// Has a transposed weight, one with a single element, and a buffer.
struct Model : torch::nn::Module {
  explicit Model(std::uint64_t seed) {
    manual_seed(seed);
    first = register_module("first", torch::nn::Linear(6, 17));
    first->to(at::kDouble);
    mix = register_parameter("mix", at::randn({5, 17}, at::kDouble).t());
    gain = register_parameter("gain", at::rand({}, at::kDouble));
    shift = register_buffer("shift", at::rand({5}, at::kDouble));
  }

  at::Tensor forward(const at::Tensor& x) {
    return first(x).tanh().mm(mix) * gain + shift;
  }

  at::Tensor weights() const {
    return at::cat({first->weight.flatten(), first->bias, mix.flatten(),
                    gain.flatten(), shift})
        .detach();
  }

  torch::nn::Linear first{nullptr};
  at::Tensor mix, gain, shift;
};

/// Twelve rows.
inline at::Tensor inputs(std::int64_t step) {
  return at::arange(72, at::kDouble).add(step).square().sin().view({12, 6});
}

/// One rank of a job with a fused optimizer.
struct Trainer {
  Trainer(Group group, std::uint64_t seed, double lr = 0.01)
      : world(std::move(group)),
        model(std::make_shared<Model>(seed)),
        ddp(model, world),
        optimizer(model->parameters(), NAdam{.lr = lr}),
        scheduler(optimizer, schedules::step_decay(2, 0.99)) {
    ddp.fuse_optimizer(optimizer);
  }

  /// Adds `noise` times numbers from this rank's own generator to the inputs.
  void step(double noise = 0) {
    const at::Tensor x =
        inputs(scheduler.steps()).chunk(world.size())[world.rank()];
    ddp(x + noise * at::randn_like(x)).square().mean().backward();
    optimizer.step();
    optimizer.zero_grad();
    scheduler.step();
  }

  void train_until(std::int64_t steps, double noise = 0) {
    while (scheduler.steps() < steps) {
      step(noise);
    }
  }

  checkpoint::State state() {
    return {{"model", ddp}, {"optimizer", optimizer}, {"scheduler", scheduler}};
  }

  Group world;
  std::shared_ptr<Model> model;
  DistributedDataParallel<std::shared_ptr<Model>> ddp;
  Optimizer optimizer;
  LrScheduler scheduler;
};

}  // namespace costep::testing
