#pragma once

#include <torch/optim/optimizer.h>

#include <memory>

#include "costep/optim.h"

namespace costep {

/// Shows an Optimizer to LibTorch's learning-rate schedulers, which see the
/// groups that it has now. The adapter keeps it alive, wherever it is moved.
///
///     TorchAdapter adapter(optimizer);
///     torch::optim::StepLR scheduler(adapter, 30, 0.1);
class TorchAdapter final : public torch::optim::Optimizer {
 public:
  explicit TorchAdapter(costep::Optimizer& optimizer)
      : Optimizer(std::vector<torch::optim::OptimizerParamGroup>{},
                  std::make_unique<Rate>(optimizer, 0)),
        optimizer_(optimizer.alias()) {
    for (const ParamGroup& group : optimizer.param_groups()) {
      param_groups_.emplace_back(
          group.params,
          std::make_unique<Rate>(optimizer, param_groups_.size()));
    }
  }

  at::Tensor step(LossClosure closure = nullptr) override {
    return optimizer_.step(closure ? closure : [] { return at::Tensor(); });
  }

  void save(torch::serialize::OutputArchive&) const override { no_state(); }
  void load(torch::serialize::InputArchive&) override { no_state(); }

 private:
  [[noreturn]] static void no_state() {
    detail::refuse(
        "a TorchAdapter has no state; save and load the optimizer itself, "
        "with costep::checkpoint");
  }

  /// The options of a group, as far as a scheduler needs them.
  class Rate final : public torch::optim::OptimizerOptions {
   public:
    Rate(const costep::Optimizer& optimizer, std::size_t group)
        : optimizer_(std::make_shared<costep::Optimizer>(optimizer.alias())),
          group_(group) {}

    double get_lr() const override { return optimizer_->lr(group_); }
    void set_lr(double lr) override {
      optimizer_->set_options(group_, {{"lr", lr}});
    }
    std::unique_ptr<OptimizerOptions> clone() const override {
      return std::make_unique<Rate>(*this);
    }

   private:
    std::shared_ptr<costep::Optimizer> optimizer_;
    std::size_t group_;
  };

  costep::Optimizer optimizer_;
};

}  // namespace costep
