#include "costep/optim/in_backward.h"

#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <atomic>
#include <iterator>
#include <optional>
#include <utility>

#include "costep/base/torch_private.h"
#include "costep/error.h"
#include "costep/optim/applied.h"
#include "costep/optim/backward_watch.h"
#include "costep/optim/core.h"

namespace costep {
namespace detail {
namespace {

class InBackward final : public Placement,
                         public BackwardListener,
                         public std::enable_shared_from_this<InBackward> {
 public:
  explicit InBackward(const Applied& applied)
      : core_(applied.core),
        options_(applied.options),
        callbacks_(applied.callbacks) {}

  void watch(const OptimizerCore& core) {
    std::vector<at::Tensor> params;
    core.for_each_param([&](const ParamGroup& group, std::size_t index,
                            const at::Tensor& param) {
      if (param.requires_grad()) {
        params.push_back(param);
        watched_.push_back(
            {static_cast<std::size_t>(&group - core.groups.data()), index,
             param});
      } else {
        frozen_.push_back(param);
      }
    });
    watch_.emplace(std::move(params), weak_from_this());
  }

  Kind kind() const override { return Kind::kInBackward; }

  StepResult step(OptimizerCore& core, const StepOptions& options) override {
    if (options.loss_scale || options.grad_scale != 1 ||
        options.scaler_scale.defined()) {
      refuse(
          "an optimizer that is applied in backward updates before it can be "
          "given a gradient scale; do not scale the loss");
    }
    const StepResult result = core.plan().run(options);
    for (const Watched& watched : watched_) {
      watched.param.mutable_grad().reset();
    }
    forget_gradients(core);
    return result;
  }

  void forget_gradients(OptimizerCore& /*core*/) override {
    passes_ = 0;
    watch_->settle();
  }

  Applied applied() const { return {core_.lock(), options_, callbacks_}; }

  void translate_error() const override { callbacks_.translate_error(); }

  void begin_pass() override {
    if (std::ranges::any_of(frozen_, &at::Tensor::requires_grad)) {
      refuse(
          "a parameter was frozen when its optimizer was applied in backward, "
          "and would never be updated; remove the optimizer from backward and "
          "apply it again");
    }
    updating_ =
        options_.register_hook && passes_ + 1 >= options_.accumulation_steps;
    if (const auto core = core_.lock(); core && updating_) {
      callbacks_.before();
      const std::scoped_lock lock(core->mutex);
      refuse_clipping(core->groups);
    }
  }

  void gradient_ready(std::size_t index, bool again) override {
    if (!updating_) {
      return;
    }
    if (again) {
      refuse("parameter ", watched_[index].index,
             " received a second gradient after its update in this backward "
             "pass, as a shared weight does under reentrant checkpointing; "
             "pass use_reentrant=False, or update it in step()");
    }
    update(watched_[index]);
  }

  void end_pass() override {
    if (!updating_) {
      ++passes_;
      return;
    }
    // Some may have had a gradient only in the earlier passes.
    for (const Watched& watched : watched_) {
      update(watched);
    }
    passes_ = 0;
    callbacks_.after();
  }

 private:
  struct Watched {
    std::size_t group;
    std::size_t index;
    at::Tensor param;
  };

  void update(const Watched& watched) {
    const at::Tensor& param = watched.param;
    const auto core = param.grad().defined() ? core_.lock() : nullptr;
    if (core) {
      const std::scoped_lock lock(core->mutex);
      Step step(core->kernels, 1);
      step.add(core->groups.at(watched.group), watched.index, param,
               param.grad(), core->states.at(watched.index));
      step.run({});
      param.mutable_grad().reset();
    }
  }

  std::weak_ptr<OptimizerCore> core_;
  InBackwardOptions options_;
  PassCallbacks callbacks_;
  std::vector<Watched> watched_;
  std::vector<at::Tensor> frozen_;
  std::optional<BackwardWatch> watch_;
  std::atomic<std::int64_t> passes_ = 0;  // since the last update
  bool updating_ = false;                 // in the present pass
};

/// A tensor's first register_hook() drops its other hooks, among them the one
/// by which a watch follows a change of dtype. So that first call is made here.
void prepare_for_user_hooks(const at::Tensor& param) {
  auto& hooks = torch_private::hooks(param);
  auto others = std::exchange(hooks, {});
  param.remove_hook(param.register_hook([](const at::Tensor&) {}));
  std::ranges::move(others, std::back_inserter(hooks));
}

}  // namespace

void refuse_clipping(std::span<const ParamGroup> groups) {
  for (const ParamGroup& group : groups) {
    if (group.max_grad_norm) {
      refuse(
          "max_grad_norm needs every gradient before the first update, so it "
          "cannot be combined with updating in backward; update in step()");
    }
  }
}

std::optional<Applied> applied_to(const at::Tensor& param) {
  const auto placement =
      std::dynamic_pointer_cast<InBackward>(listener_of(param));
  return placement ? std::optional(placement->applied()) : std::nullopt;
}

void place_in_backward(const Applied& applied) {
  const auto& [core, options, callbacks] = applied;
  if (options.accumulation_steps < 1) {
    refuse("accumulation_steps must be at least 1, but is ",
           options.accumulation_steps);
  }
  const std::scoped_lock lock(core->mutex);
  refuse_clipping(core->groups);
  const auto placement = std::make_shared<InBackward>(applied);
  placement->watch(*core);
  core->place(placement);
}

}  // namespace detail

void apply_optimizer_in_backward(Optimizer& optimizer,
                                 const InBackwardOptions& options) {
  for (const at::Tensor& param : optimizer.parameters()) {
    if (param.requires_grad()) {
      detail::prepare_for_user_hooks(param);
    }
  }
  detail::place_in_backward({optimizer.core(), options, {}});
}

void remove_optimizer_from_backward(Optimizer& optimizer) {
  detail::OptimizerCore& core = *optimizer.core();
  const std::scoped_lock lock(core.mutex);
  using Kind = detail::Placement::Kind;
  if (core.is(Kind::kInBackward) || core.is(Kind::kUnattended)) {
    core.leave_placement();
  }
}

}  // namespace costep
