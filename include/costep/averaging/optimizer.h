#pragma once

#include <memory>

#include "costep/averaging/averager.h"
#include "costep/checkpoint/entry.h"
#include "costep/optim/optimizer.h"

namespace costep {

/// What a PostLocalSGDOptimizer averages besides the parameters.
struct PostLocalSGDOptimizerOptions {
  /// Such as `net->buffers()`. Those of integers, and those that are equal on
  /// all ranks, are left alone.
  std::vector<at::Tensor> buffers;

  /// Averages the inner optimizer's moments too, but not its step counts.
  bool average_state = false;
};

/// Steps an optimizer on this rank alone, and then lets an averager take its
/// turn. Groups, options and schedulers stay with the inner optimizer. Where it
/// keeps master weights, the averager gets those in place of the rounded
/// parameters.
///
///     PostLocalSGDOptimizer optimizer(
///         inner, std::make_shared<PeriodicModelAverager>(4, 100, world));
class PostLocalSGDOptimizer {
 public:
  /// A copy of the inner optimizer's state, and the averager's.
  struct State {
    OptimizerState optimizer;
    checkpoint::Value averager;
  };

  /// Keeps `optimizer` alive, and refuses one whose state is divided among all
  /// ranks, now or at any later step.
  PostLocalSGDOptimizer(Optimizer& optimizer,
                        std::shared_ptr<ModelAverager> averager,
                        const PostLocalSGDOptimizerOptions& options = {});

  /// A LibTorch optimizer must outlive this one. With it there is no optim(),
  /// `average_state`, StepOptions or state_dict(); use checkpoint::save.
  PostLocalSGDOptimizer(torch::optim::Optimizer& optimizer,
                        std::shared_ptr<ModelAverager> averager,
                        const PostLocalSGDOptimizerOptions& options = {});

  /// A step that `loss_scale` skips still counts, and joins its averaging.
  StepResult step(const StepOptions& options = {});

  /// Passes `closure` to the inner optimizer, and returns its loss.
  at::Tensor step(const std::function<at::Tensor()>& closure);

  void zero_grad(bool set_to_none = true);

  /// Averages over all ranks now, as before an evaluation or an export.
  void synchronize();

  /// The inner optimizer's present parameters, group after group.
  std::vector<at::Tensor> parameters() const;

  /// The inner optimizer, for schedulers and options.
  Optimizer& optim() const { return ours("optim()"); }

  ModelAverager& averager() const { return *averager_; }

  /// This rank's state. The averager's tensors are shared until the next step.
  State state_dict() const;
  void load_state_dict(const State& saved);

  /// For checkpoint::save and load. Each rank gets its own state back, or on
  /// another number of ranks the mean of all.
  checkpoint::State checkpoint_entries() const;

 private:
  PostLocalSGDOptimizer(std::shared_ptr<ModelAverager> averager,
                        PostLocalSGDOptimizerOptions options);

  Optimizer& ours(const char* purpose) const;
  void require_local_update() const;
  void advance();

  using Method = void (ModelAverager::*)(at::TensorList, const ExtraTensors&);
  void average(Method method) const;

  std::unique_ptr<Optimizer> ours_;
  torch::optim::Optimizer* theirs_ = nullptr;
  std::shared_ptr<ModelAverager> averager_;
  PostLocalSGDOptimizerOptions options_;
};

namespace detail {

/// Refuses a `model` with a trainable parameter that is not `optimized`.
void require_whole_model(
    const std::vector<std::pair<std::string, at::Tensor>>& model,
    at::TensorList optimized);

}  // namespace detail
}  // namespace costep
