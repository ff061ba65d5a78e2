// ZeroRedundancyOptimizer: a sharded update on gradients that some wrapper has
// averaged already.

#include "costep/parallel/zero.h"

#include "costep/optim/gradients.h"
#include "costep/parallel/agreement.h"
#include "costep/parallel/sharding/placements.h"

namespace costep {
namespace detail {
namespace {

constexpr const char* kDiffer =
    "ZeroRedundancyOptimizer: the ranks' parameters differ";

Trainable numbered(std::size_t index, const at::Tensor& param) {
  return trainable_of(c10::str("parameter ", index), param);
}

/// Announces a step, and gives idle ranks its gradients and any `settings`.
/// PyTorch's Join enables the optimizer's `own` joiner. Otherwise the step is
/// an event of the wrapper's, which knows it by `key` if it was told of it.
Quorum announce_step(Joiner& own, const void* key, at::TensorList params,
                     Settings* settings) {
  const auto wrapper = wrapper_of(params);
  const bool theirs =
      wrapper && (!own.options.enabled || wrapper->joiner().has(key));
  Joiner& joiner = theirs ? wrapper->joiner() : own;
  const Quorum quorum = joiner.announce(theirs ? key : &own);
  if (settings != nullptr) {
    settings->share(joiner.channel(), quorum);
  }
  share_gradients(joiner.channel(), quorum, params);
  return quorum;
}

class Zero final : public DividedPlacement,
                   public std::enable_shared_from_this<Zero> {
 public:
  explicit Zero(std::shared_ptr<Joiner> joiner)
      : DividedPlacement(joiner->channel()), joiner_(std::move(joiner)) {}

  Kind kind() const override { return Kind::kZero; }
  View view() const override { return whole_ ? View::kWhole : View::kOwnPart; }

  StepResult step(OptimizerCore& core, const StepOptions& options) override {
    Settings settings(core.groups, options);
    announce_step(*joiner_, &core, params_, &settings);
    return run(core, settings, averaged_gradient);
  }

  std::shared_ptr<Placement> leave(OptimizerCore& /*core*/) override {
    return shared_from_this();  // unfusing leaves it as it is
  }

  void regroup(OptimizerCore& core,
               std::span<const ParamGroup> groups) override {
    std::vector<at::Tensor> params = params_of(groups);
    for (std::size_t i = 0; i < params_.size(); ++i) {
      if (i == params.size() || !params[i].is_same(params_[i])) {
        Placement::regroup(core, groups);  // which refuses
      }
    }
    refuse_overlaps(groups);
    std::vector<std::string> lines;
    for_each_param(groups, [&](const ParamGroup& group, std::size_t index,
                               const at::Tensor& param) {
      lines.push_back(
          describe(group, &group - groups.data(), numbered(index, param)));
    });
    require_agreement(update_.channel(), kDiffer, lines);
    for_each_param(groups, [&](const ParamGroup& group, std::size_t index,
                               const at::Tensor& param) {
      if (const Trainable trainable = numbered(index, param);
          index >= params_.size() && can_divide(group, trainable)) {
        update_.add(trainable, &group - groups.data(), index);
      }
    });
    params_ = std::move(params);
  }

 private:
  std::shared_ptr<Joiner> joiner_;
  std::vector<at::Tensor> params_;
};

}  // namespace

void place_zero(OptimizerCore& core, std::shared_ptr<Joiner> joiner) {
  const std::scoped_lock lock(core.mutex);
  const auto zero = std::make_shared<Zero>(std::move(joiner));
  zero->regroup(core, core.groups);
  core.place(zero);
}

TensorOwners::TensorOwners(const Group& group)
    : joiner_(std::make_shared<Joiner>(group.duplicate())),
      update_(std::make_shared<ShardedUpdate>(joiner_->channel())) {}

std::vector<int> TensorOwners::add(const std::vector<at::Tensor>& params) {
  std::vector<Trainable> trainables;
  std::vector<std::string> lines;
  for (const at::Tensor& param : params) {
    trainables.push_back(numbered(params_.size() + lines.size(), param));
    lines.push_back(describe(trainables.back()) +
                    (param.requires_grad() ? "" : ", frozen"));
  }
  require_agreement(update_->channel(), kDiffer, lines);
  params_.insert(params_.end(), params.begin(), params.end());
  return update_->add_whole(trainables);
}

std::optional<int> TensorOwners::begin_step() const {
  const Quorum quorum = announce_step(*joiner_, this, params_, nullptr);
  return quorum.full ? std::nullopt : std::optional(quorum.root);
}

void TensorOwners::zero_grad(bool set_to_none) const {
  for (const at::Tensor& param : params_) {
    clear_gradient(param, set_to_none);
  }
}

void TensorOwners::publish() const {
  const c10::NoGradGuard no_grad;
  std::vector<Shard*> trained;
  for (Shard& shard : update_->shards()) {
    const at::Tensor& param = shard.trainable.param;
    if (param.requires_grad() || param.grad().defined()) {
      trained.emplace_back(&shard)->open(update_->channel().rank());
    }
  }
  update_->publish(trained);
  std::ranges::for_each(trained, &Shard::close);
}

}  // namespace detail

ZeroRedundancyOptimizer<Optimizer>::ZeroRedundancyOptimizer(
    std::vector<at::Tensor> params, const Group& group, AnyRule rule,
    const OptimizerOptions& options)
    : ZeroRedundancyOptimizer({{std::move(params), std::move(rule),
                                options.max_grad_norm, options.master_weights}},
                              group) {}

ZeroRedundancyOptimizer<Optimizer>::ZeroRedundancyOptimizer(
    std::vector<ParamGroup> groups, const Group& group)
    : Optimizer(std::move(groups)) {
  detail::place_zero(*core(),
                     std::make_shared<detail::Joiner>(group.duplicate()));
}

}  // namespace costep
