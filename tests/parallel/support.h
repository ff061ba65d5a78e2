#pragma once

#include <torch/nn/module.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adamw.h>

#include "costep/comm/spawn.h"
#include "costep/parallel/data_parallel.h"
#include "tests/optim/support.h"

namespace costep::testing {

/// A model with a tied weight, a transposed one, a frozen one, tensors too
/// small to share out, and a layer that only some calls use.
struct Net : torch::nn::Module {
  torch::nn::Linear first{6, 17}, middle{17, 17}, spare{17, 17}, last{17, 3};
  at::Tensor mix, gain, frozen;

  explicit Net(std::uint64_t seed, at::ScalarType dtype = at::kDouble) {
    register_module("first", first);
    register_module("middle", middle);
    register_module("spare", spare);
    register_module("last", last);
    to(dtype);
    register_parameter("tied", middle->weight);
    mix = register_parameter("mix", at::empty({17, 17}, dtype).t());
    gain = register_parameter("gain", at::empty({}, dtype));
    frozen = register_parameter("frozen", at::empty({3}, dtype), false);
    manual_seed(seed);
    for (const at::Tensor& param : parameters()) {
      param.detach().normal_(0, 0.4);
    }
  }

  at::Tensor forward(const at::Tensor& x, bool use_spare = true) {
    at::Tensor hidden = middle(middle(first(x).tanh()).tanh().mm(mix)).tanh();
    if (use_spare) {
      hidden = spare(hidden).tanh();
    }
    return last(hidden) * gain + frozen;
  }

  /// Each tensor once.
  Tensors weights() const {
    return {first->weight, first->bias, middle->weight, middle->bias,
            spare->weight, spare->bias, last->weight,   last->bias,
            mix,           gain,        frozen};
  }
};

/// The inputs of a step: twelve rows, which divide among 1 to 4 ranks.
inline at::Tensor batch(int step, at::ScalarType dtype = at::kDouble) {
  return at::arange(72, at::kDouble)
      .add(72 * step)
      .square()
      .sin()
      .view({12, 6})
      .to(dtype);
}

inline at::Tensor share_of(const at::Tensor& whole, const Group& world) {
  return whole.chunk(world.size())[world.rank()];
}

inline at::Tensor loss_of(const at::Tensor& output) {
  return output.sub(0.5).square().mean();
}

enum class Mode : std::uint8_t { kAveraged, kFused, kSharded, kInBackward };
inline constexpr std::array kModes{Mode::kAveraged, Mode::kFused,
                                   Mode::kSharded, Mode::kInBackward};

inline constexpr double kRate = 0.01;

/// One rank's model and optimizer. Ranks start from different weights, and the
/// buckets are small, so that there are several.
struct Replica {
  std::shared_ptr<Net> net;
  DistributedDataParallel<std::shared_ptr<Net>> ddp;
  Optimizer optimizer;
  Group world;

  Replica(const Group& group, Mode mode, const OptimizerOptions& options = {},
          at::ScalarType dtype = at::kDouble)
      : net(std::make_shared<Net>(group.rank(), dtype)),
        ddp(net, group,
            {.bucket_cap_mb = 0.002, .gradient_as_bucket_view = true}),
        optimizer(net->weights(), AdamW{.lr = kRate}, options),
        world(group) {
    if (mode != Mode::kAveraged) {
      ddp.fuse_optimizer(optimizer,
                         {.in_backward = mode == Mode::kInBackward,
                          .shard_gradients = mode == Mode::kSharded});
    }
  }

  void backward(int step, bool use_spare = true) {
    loss_of(
        ddp(share_of(batch(step, net->gain.scalar_type()), world), use_spare))
        .backward();
  }

  void train(int begin, int end) {
    for (int step = begin; step < end; ++step) {
      backward(step);
      optimizer.step();
      optimizer.zero_grad();
    }
  }
};

/// One process on the whole batch, with LibTorch's optimizer.
struct Reference {
  Net net{0};
  torch::optim::AdamW optimizer{net.weights(), kRate};

  void backward(int step) { loss_of(net.forward(batch(step))).backward(); }

  void step() {
    optimizer.step();
    optimizer.zero_grad();
  }

  void train(int begin, int end) {
    for (int at = begin; at < end; ++at) {
      backward(at);
      step();
    }
  }
};

inline void expect_identical_replicas(const Tensors& weights,
                                      const Group& world) {
  const Tensors roots = clones_of(weights);
  for (const at::Tensor& root : roots) {
    world.broadcast(root.detach(), 0);
  }
  EXPECT_TRUE(close(weights, roots));
}

inline void expect_reference_weights(const Replica& replica,
                                     const Reference& reference) {
  EXPECT_TRUE(close(replica.net->weights(), reference.net.weights(), 1e-10));
  expect_identical_replicas(replica.net->weights(), replica.world);
}

/// Runs `test` on thread ranks, with shared memory and then over Gloo.
inline void on_each_backend(int size, const std::function<void(Group)>& test) {
  spawn(size, test, {.timeout = std::chrono::seconds(60)});
#ifndef __SANITIZE_THREAD__  // Gloo is not instrumented
  spawn(size, test, {.timeout = std::chrono::seconds(60), .gloo_only = true});
#endif
}

}  // namespace costep::testing
