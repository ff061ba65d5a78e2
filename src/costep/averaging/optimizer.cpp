#include "costep/averaging/optimizer.h"

#include <torch/optim/optimizer.h>

#include <unordered_set>

#include "costep/averaging/exact_tensors.h"

namespace costep {

void detail::require_whole_model(
    const std::vector<std::pair<std::string, at::Tensor>>& model,
    at::TensorList optimized) {
  std::unordered_set<const c10::TensorImpl*> known;
  for (const at::Tensor& param : optimized) {
    known.insert(param.unsafeGetTensorImpl());
  }
  for (const auto& [name, param] : model) {
    if (param.requires_grad() && !known.contains(param.unsafeGetTensorImpl())) {
      refuse("'", name,
             "' requires a gradient but is not in the optimizer, so nothing "
             "would average it; add it or freeze it, or else register "
             "post_localSGD_hook and wrap each optimizer in a "
             "PostLocalSGDOptimizer");
    }
  }
}

PostLocalSGDOptimizer::PostLocalSGDOptimizer(
    std::shared_ptr<ModelAverager> averager,
    PostLocalSGDOptimizerOptions options)
    : averager_(std::move(averager)), options_(std::move(options)) {
  if (!averager_) {
    detail::refuse("the averager is null");
  }
}

PostLocalSGDOptimizer::PostLocalSGDOptimizer(
    Optimizer& optimizer, std::shared_ptr<ModelAverager> averager,
    const PostLocalSGDOptimizerOptions& options)
    : PostLocalSGDOptimizer(std::move(averager), options) {
  detail::require_local_update(*optimizer.core());
  ours_ = std::make_unique<Optimizer>(optimizer.alias());
}

PostLocalSGDOptimizer::PostLocalSGDOptimizer(
    torch::optim::Optimizer& optimizer, std::shared_ptr<ModelAverager> averager,
    const PostLocalSGDOptimizerOptions& options)
    : PostLocalSGDOptimizer(std::move(averager), options) {
  theirs_ = &optimizer;
  if (options.average_state) {
    ours("average_state");
  }
}

Optimizer& PostLocalSGDOptimizer::ours(const char* purpose) const {
  if (ours_ == nullptr) {
    detail::refuse(purpose,
                   " needs a costep::Optimizer inside the "
                   "PostLocalSGDOptimizer, not one of LibTorch's");
  }
  return *ours_;
}

StepResult PostLocalSGDOptimizer::step(const StepOptions& options) {
  require_local_update();
  StepResult result;
  if (ours_ != nullptr || options.grad_scale != 1 || options.loss_scale ||
      options.grad_norm) {
    result = ours("StepOptions").step(options);
  } else {
    theirs_->step();
  }
  advance();
  return result;
}

at::Tensor PostLocalSGDOptimizer::step(
    const std::function<at::Tensor()>& closure) {
  require_local_update();
  at::Tensor loss =
      ours_ != nullptr ? ours_->step(closure) : theirs_->step(closure);
  advance();
  return loss;
}

void PostLocalSGDOptimizer::require_local_update() const {
  if (ours_ != nullptr) {
    detail::require_local_update(*ours_->core());
  }
}

void PostLocalSGDOptimizer::advance() {
  if (averager_->is_due()) {
    average(&ModelAverager::average_parameters);
  } else {
    averager_->average_parameters({});
  }
}

void PostLocalSGDOptimizer::zero_grad(bool set_to_none) {
  ours_ != nullptr ? ours_->zero_grad(set_to_none)
                   : theirs_->zero_grad(set_to_none);
}

void PostLocalSGDOptimizer::synchronize() {
  average(&ModelAverager::synchronize);
}

void PostLocalSGDOptimizer::average(Method method) const {
  const auto run = [&](const std::vector<at::Tensor>& weights,
                       NamedTensors extras) {
    for (std::size_t i = 0; i < options_.buffers.size(); ++i) {
      extras.emplace(c10::str("buffer ", i), options_.buffers[i]);
    }
    const bool has_extras = !options_.buffers.empty() || options_.average_state;
    std::invoke(method, *averager_, weights,
                has_extras ? ExtraTensors(std::move(extras)) : std::nullopt);
  };
  if (ours_ != nullptr) {
    detail::average_exactly(*ours_->core(), options_.average_state, run);
  } else {
    run(parameters(), {});
  }
}

std::vector<at::Tensor> PostLocalSGDOptimizer::parameters() const {
  if (ours_ != nullptr) {
    return ours_->parameters();
  }
  std::vector<at::Tensor> params;
  for (const auto& group : theirs_->param_groups()) {
    params.insert(params.end(), group.params().begin(), group.params().end());
  }
  return params;
}

PostLocalSGDOptimizer::State PostLocalSGDOptimizer::state_dict() const {
  return {ours("state_dict()").state_dict(), averager_->state_dict()};
}

void PostLocalSGDOptimizer::load_state_dict(const State& saved) {
  Optimizer& inner = ours("load_state_dict()");
  const checkpoint::Value before = averager_->state_dict();
  averager_->load_state_dict(saved.averager);
  try {
    inner.load_state_dict(saved.optimizer);
  } catch (...) {
    averager_->load_state_dict(before);
    throw;
  }
}

checkpoint::State PostLocalSGDOptimizer::checkpoint_entries() const {
  constexpr auto kMean = checkpoint::OnResize::kMean;
  return {{"", ours_ != nullptr ? checkpoint::per_rank(*ours_, kMean)
                                : checkpoint::per_rank(*theirs_, kMean)},
          {"averager", *averager_}};
}

}  // namespace costep
