// ZeroRedundancyOptimizer: a sharded update on gradients that some wrapper has
// averaged already.

#include "costep/parallel/zero.h"

#include "costep/optim/gradients.h"
#include "costep/optim/overlap.h"
#include "costep/parallel/agreement.h"
#include "costep/parallel/sharding/fuse.h"
#include "costep/parallel/sharding/sharded_update.h"

namespace costep {
namespace detail {
namespace {

/// Refuses unless all ranks add like tensors to the `known` ones.
std::vector<Trainable> agree_on(const Group& channel, at::TensorList params,
                                std::size_t known,
                                std::vector<std::string> lines = {}) {
  std::vector<Trainable> trainables;
  for (const at::Tensor& param : params) {
    trainables.push_back(trainable_of(c10::str("parameter ", known++), param));
    lines.push_back(describe(trainables.back()) +
                    (param.requires_grad() ? "" : ", frozen"));
  }
  require_agreement(
      channel, "ZeroRedundancyOptimizer: the ranks' parameters differ", lines);
  return trainables;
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

class Zero final : public ShardedUpdate {
 public:
  explicit Zero(std::shared_ptr<Joiner> joiner)
      : ShardedUpdate(joiner->channel()), joiner_(std::move(joiner)) {}

  Kind kind() const override { return Kind::kZero; }
  View view() const override { return whole_ ? View::kWhole : View::kOwnPart; }

  StepResult step(OptimizerCore& core, const StepOptions& options) override {
    Settings settings(core.groups, options);
    announce_step(*joiner_, &core, params_, &settings);
    return agree_and_update(core, settings, averaged_gradient);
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
    refuse_overlaps(params);
    std::vector<std::string> lines;
    for (const ParamGroup& group : groups) {
      lines.push_back(
          c10::str(group.rule.name(), " over ", group.params.size(),
                   " with state_dtype ",
                   group.state_dtype.value_or(at::ScalarType::Undefined)));
    }
    const auto all = agree_on(channel_, params, 0, lines);
    for (std::size_t i = params_.size(); i < params.size(); ++i) {
      add(all[i], group_of(groups, i), i);
    }
    choose_owners();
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

struct TensorOwners::Parts {
  Partition partition;
  Publisher publisher;
  std::vector<Shard> shards;
};

TensorOwners::TensorOwners(const Group& group)
    : joiner_(std::make_shared<Joiner>(group.duplicate())),
      parts_(std::make_shared<Parts>(Partition(group.size()),
                                     Publisher(joiner_->channel()))) {}

std::vector<int> TensorOwners::add(const std::vector<at::Tensor>& params) {
  const auto added = agree_on(joiner_->channel(), params, params_.size());
  std::vector<std::int64_t> costs;
  costs.reserve(params.size());
  for (const at::Tensor& param : params) {  // a frozen one has no state
    costs.push_back(params_.emplace_back(param).requires_grad() ? param.nbytes()
                                                                : 0);
  }
  std::vector<int> owners = parts_->partition.by_tensor(costs);
  for (std::size_t i = 0; i < owners.size(); ++i) {
    parts_->shards.push_back(
        {added[i], parts_->partition.all_to(owners[i], params[i].numel())});
  }
  return owners;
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
  for (Shard& shard : parts_->shards) {
    const at::Tensor& param = shard.trainable.param;
    if (param.requires_grad() || param.grad().defined()) {
      trained.emplace_back(&shard)->open(joiner_->channel().rank());
    }
  }
  parts_->publisher.publish(trained);
  std::ranges::for_each(trained, &Shard::close);
}

}  // namespace detail

ZeroRedundancyOptimizer<Optimizer>::ZeroRedundancyOptimizer(
    std::vector<at::Tensor> params, const Group& group, AnyRule rule,
    const OptimizerOptions& options)
    : ZeroRedundancyOptimizer(
          std::vector{options.group(std::move(params), std::move(rule))},
          group) {}

ZeroRedundancyOptimizer<Optimizer>::ZeroRedundancyOptimizer(
    std::vector<ParamGroup> groups, const Group& group)
    : Optimizer(std::move(groups)) {
  detail::place_zero(*core(),
                     std::make_shared<detail::Joiner>(group.duplicate()));
}

}  // namespace costep
