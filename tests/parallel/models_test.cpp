// The kinds of model and scheduler that the wrapper and checkpoints take.

#include <torch/csrc/jit/api/module.h>
#include <torch/optim/schedulers/reduce_on_plateau_scheduler.h>
#include <torch/optim/schedulers/step_lr.h>
#include <torch/optim/sgd.h>

#include "costep/checkpoint.h"
#include "costep/rpc/error.h"
#include "costep/sync_batch_norm.h"
#include "tests/parallel/support.h"
#include "tests/scratch.h"

namespace costep::testing {
namespace {

static_assert(std::derived_from<UsageError, Error> &&
              std::derived_from<CommError, Error> &&
              std::derived_from<checkpoint::CheckpointError, Error> &&
              std::derived_from<rpc::RemoteError, Error>);

torch::jit::Module scripted(double start) {
  torch::jit::Module module("Scale");
  module.register_attribute("training", c10::BoolType::get(), true);
  module.register_parameter("weight", at::full({2}, start).requires_grad_(),
                            false);
  module.register_buffer("shift", at::full({2}, start));
  module.define(
      "def forward(self, x):\n  return x * self.weight + self.shift\n");
  return module;
}

TEST(Models, AScriptModuleIsWrappedAndSaved) {
  const Scratch folder;
  spawn(2, [&](const Group& world) {
    torch::jit::Module module = scripted(1 + world.rank());
    DistributedDataParallel ddp(module, world);
    Optimizer optimizer(ddp.parameters(), SGD{.lr = 1});
    const at::Tensor x = at::arange(2.0) + 2 * world.rank();
    ddp(x).toTensor().sum().backward();
    optimizer.step();
    const std::vector<c10::IValue> inputs{x};
    EXPECT_TRUE(ddp(inputs).toTensor().equal(-x * at::arange(2.0) + 1));
    checkpoint::save({{"model", ddp}}, folder.path, world);
  });
  torch::jit::Module loaded = scripted(9);
  checkpoint::load({{"model", loaded}}, folder.path);
  EXPECT_TRUE(loaded.attr("weight").toTensor().equal(-at::arange(2.0)));
  EXPECT_TRUE(loaded.attr("shift").toTensor().equal(at::ones({2})));
}

TEST(Models, AListOfParametersIsWrappedAndFilledInPlace) {
  const Scratch folder;
  spawn(2, [&](const Group& world) {
    Tensors params{at::full({3}, world.rank() + 1.0).requires_grad_()};
    DistributedDataParallel ddp(params, world);
    Optimizer optimizer(params, SGD{.lr = 1});
    ddp.fuse_optimizer(optimizer);
    for (int step = 0; step < 3; ++step) {
      (params[0] * at::arange(3.0) * (2 * world.rank())).sum().backward();
      optimizer.step();
      optimizer.zero_grad();
    }
    checkpoint::save({{"model", ddp}}, folder.path, world);
  });
  const at::Tensor weight = at::zeros({3}).requires_grad_();
  Tensors params{weight};
  Tensors history;
  checkpoint::load({{"model", params}}, folder.path);
  checkpoint::load({{"model", history}}, folder.path);
  EXPECT_TRUE(weight.equal(1 - 3 * at::arange(3.0)));
  EXPECT_TRUE(history.at(0).equal(weight));
}

TEST(Models, LibTorchsSchedulersResume) {
  const Scratch folder;
  const auto rate_after = [&](int steps, bool resumes) {
    torch::optim::SGD optimizer(random_params(), 1.0);
    torch::optim::StepLR stepped(optimizer, 3, 0.5);
    torch::optim::ReduceLROnPlateauScheduler plateau(
        optimizer, torch::optim::ReduceLROnPlateauScheduler::min, 0.3, 2);
    const checkpoint::State state{
        {"optimizer", optimizer}, {"stepped", stepped}, {"plateau", plateau}};
    if (resumes) {
      checkpoint::load(state, folder.path);
    }
    for (int step = 0; step < steps; ++step) {
      stepped.step();
      plateau.step(1);
    }
    checkpoint::save(state, folder.path);
    return optimizer.param_groups()[0].options().get_lr();
  };
  const double expected = rate_after(7, false);
  rate_after(2, false);
  EXPECT_EQ(rate_after(5, true), expected);
}

TEST(Models, SyncBatchNormEqualsOneProcess) {
  const at::Tensor x = at::randn({6, 4, 2});
  torch::nn::BatchNorm1d whole(4);
  const at::Tensor expected = whole(x);
  spawn(3, [&](const Group& world) {
    SyncBatchNorm norm(4, world);
    EXPECT_TRUE(norm(x.chunk(3)[world.rank()])
                    .allclose(expected.chunk(3)[world.rank()], 1e-4, 1e-6));
    EXPECT_TRUE(norm->running_var.allclose(whole->running_var));
  });
}

}  // namespace
}  // namespace costep::testing
