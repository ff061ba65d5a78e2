// The default fusing, which gives the bits of an ordinary step.
//
// The wrapper averages gradients as it always does, and in step() the ranks of
// a host share out the work. That is sound only while they all have the same
// gradients, settings and state, so each step begins by comparing those:
//
// - Gradients are known to be alike after a pass that averaged them. After any
//   other, as under no_sync() or a hook, their checksums are compared. If they
//   differ, each rank goes on alone with the whole state.
// - Whoever looks at the state is lent a copy of all of it, which the next step
//   takes back. If a rank has edited its copy, all compare checksums.

#include "costep/base/digest.h"
#include "costep/optim/gradients.h"
#include "costep/optim/overlap.h"
#include "costep/parallel/agreement.h"
#include "costep/parallel/sharding/fuse.h"
#include "costep/parallel/sharding/sharded_update.h"
#include "costep/parallel/sharding/shared_state.h"

namespace costep::detail {
namespace {

class Fused final : public ShardedUpdate {
 public:
  Fused(const Group& host, Group group, bool on_cpu)
      : ShardedUpdate(host),
        group_(std::move(group)),
        alone_(!on_cpu || !host.shares_memory() || host.size() == 1) {}

  Kind kind() const override { return Kind::kFused; }
  View view() const override {
    return shards_.empty() ? View::kWhole
           : whole_        ? View::kLent
                           : View::kOnDemand;
  }

  void settle(OptimizerCore& core) override {
    if (view() == View::kOnDemand) {
      shared_.read(shards_, core);
      as_lent_ = digest_of_state(core);
    }
    whole_ = true;
  }

  // After settle() there are no shards to gather or to save.
  void consolidate(OptimizerCore&, std::optional<int>) override {}
  std::optional<StateShard> shard_of(const OptimizerCore& core,
                                     std::size_t index) const override {
    return whole_ ? std::nullopt : ShardedUpdate::shard_of(core, index);
  }

  bool is_divided_among(const Group& group) const override {
    return view() == View::kOnDemand && group == group_ &&
           channel_.size() == group.size();
  }

  void adopt_state(OptimizerCore& /*core*/, bool whole) override {
    whole_ = whole;
    as_lent_.reset();
  }

  void require_local_update(OptimizerCore& core) override {
    if (!std::exchange(alone_, true)) {
      regroup(core, core.groups);
    }
  }

  /// Its wrappers are those whose Joiner has the optimizer.
  void regroup(OptimizerCore& core,
               std::span<const ParamGroup> groups) override {
    settle(core);
    adopt_state(core, true);
    shards_.clear();
    partition_ = Partition(channel_.size());
    std::exchange(shared_, {});
    regrouped_ = true;
    const auto alive = std::exchange(wrappers_, {});
    for_each_param(groups, [&](const ParamGroup& group, std::size_t index,
                               const at::Tensor& param) {
      if (const auto wrapper = wrapper_of(param);
          wrapper && wrapper->joiner().has(&core)) {
        wrappers_.try_emplace(wrapper, wrapper->generation());
        if (!alone_ && wrapper->model().group == group_ && param.is_cpu()) {
          add(*wrapper->find(param), group, index);
        }
      }
    });
    choose_owners();
  }

  std::shared_ptr<Placement> leave(OptimizerCore& core) override {
    regroup(core, core.groups);
    return wrappers_.empty() ? nullptr : shared_from_this();
  }

  StepResult step(OptimizerCore& core, const StepOptions& options) override;

 private:
  bool can_share(OptimizerCore& core, const Settings& settings);

  std::uint64_t digest_of_state(OptimizerCore& core) const {
    std::uint64_t digest = 0;
    for (const Shard& shard : shards_) {
      ParamState& state = core.states[shard.index];
      for (const at::Tensor& number :
           {state.step, state.scalars[0], state.scalars[1]}) {
        digest = digest_of(number, digest);
      }
      for (const at::Tensor* each : state.per_element()) {
        const bool is_like =
            each->defined() && each->sizes() == shard.trainable.sizes;
        digest = digest_of(is_like ? shard.laid_out(*each) : *each, digest);
      }
    }
    return digest;
  }

  Group group_;  // of the first wrapper; others' parameters are not divided
  bool alone_;   // whether this rank takes ordinary steps
  bool regrouped_ = false;  // since the last step
  SharedState shared_;
  std::optional<std::uint64_t> as_lent_;  // the digest of the unedited state

  struct Seen {
    std::int64_t generation;
    std::int64_t average = 0;  ///< the last_average() of the last step
  };
  std::map<std::shared_ptr<Reducer>, Seen> wrappers_;
};

StepResult Fused::step(OptimizerCore& core, const StepOptions& options) {
  Reducer* joining = nullptr;
  bool stale = std::ranges::any_of(shards_, [](const Shard& shard) {
    const at::Tensor& grad = shard.trainable.param.grad();
    return grad.defined() && grad.is_sparse();  // as the first pass has shown
  });
  for (const auto& [wrapper, seen] : wrappers_) {
    wrapper->settle();
    stale |= wrapper->is_retired() || wrapper->generation() != seen.generation;
    if (wrapper->joiner().options.enabled && !wrapper->is_retired()) {
      joining = wrapper.get();
    }
  }
  if (stale || misfit(core) != nullptr) {
    regroup(core, core.groups);
  }
  if (shards_.empty() && joining == nullptr) {
    return core.plan().run(options);
  }
  Settings settings(core.groups, options, [&](const at::Tensor& param) {
    return std::ranges::any_of(wrappers_, [&](const auto& wrapper) {
      return wrapper.first->find(param) != nullptr;
    });
  });
  Quorum quorum;
  if (joining != nullptr) {
    std::vector<at::Tensor> params = params_of(core.groups);
    quorum = joining->joiner().announce(&core);
    std::erase_if(params, [&](const at::Tensor& param) {
      if (!quorum.here) {
        param.mutable_grad().reset();
      }
      return joining->find(param) == nullptr;
    });
    settings.share(joining->channel(), quorum);
    share_gradients(joining->channel(), quorum, params);
  }
  if (!quorum.full) {
    settle(core);  // an idle rank misses what the loop does to the state
  } else if (!shards_.empty() && !can_share(core, settings)) {
    require_local_update(core);
  }
  if (settings.overflowed()) {
    return {.skipped = true};
  }
  if (shards_.empty() || !quorum.full) {
    return core.plan(settings.groups()).run(settings.options());
  }
  shared_.begin_writing(channel_);
  cut_state(core);
  return update(core, settings, averaged_gradient, /*measures_whole=*/true,
                [&] { shared_.end_writing(channel_, shards_, core); });
}

bool Fused::can_share(OptimizerCore& core, const Settings& settings) {
  // What an ordinary step would refuse must not fail the channel.
  bool can = !find_overlap(params_of(core.groups));
  core.for_each_param(
      [&](const ParamGroup& group, std::size_t index, const at::Tensor& param) {
        if (const at::Tensor& grad = param.grad(); grad.defined()) {
          check_gradient(group.rule.erased().name, index, param, grad);
          usable_gradient(group.rule.erased(), index, grad);
          can &= grad.layout() == at::kStrided || find(index) == nullptr;
        }
      });
  int any = can ? 0 : kDoubt;
  any |= whole_ && as_lent_ != digest_of_state(core) ? kEdited : 0;
  any |= std::exchange(regrouped_, false) ? kRegrouped : 0;
  bool checks = true;
  for (auto& [wrapper, seen] : wrappers_) {
    const std::int64_t average = wrapper->last_average();
    any |= std::exchange(seen.average, average) == average || average == 0
               ? kDoubt
               : 0;
    checks &= wrapper->checks_replicas();
  }
  const std::uint64_t hash = fingerprint(core, settings);
  const bool same = compare(hash, any);
  if ((any & kRegrouped) != 0) {  // perhaps on one rank, for its own parameters
    settle(core);
    std::exchange(shared_, {});
  }
  if ((any & kDoubt) != 0) {
    std::uint64_t digest = can ? 0 : 1;
    for (const Shard& shard : shards_) {
      digest = digest_of(shard.laid_out(shard.trainable.param.grad()), digest);
    }
    if (!all_equal(channel_, digest) || !can) {
      return false;
    }
  }
  if (!same && checks) {
    agree(hash, settings);  // which says how they differ
  }
  const auto error =
      same && (any & kWritten) != 0 ? compare_written() : std::nullopt;
  if (error && checks) {
    refuse(*error);
  }
  if (!same || error) {
    return false;
  }
  if ((any & kEdited) != 0) {
    settle(core);
    can = all_equal(channel_, digest_of_state(core));
    if (!can && checks) {
      refuse(kStatesDiffer);
    }
  }
  return can;
}

}  // namespace

void place_fused(OptimizerCore& core, const Reducer& reducer) {
  if (!core.placement) {
    const Group& all = reducer.channel();
    const bool on_cpu = std::ranges::all_of(
        reducer.model().trainables, &at::Tensor::is_cpu, &Trainable::param);
    core.placement = std::make_shared<Fused>(
        on_cpu && !all.shares_memory() ? all.split_by_host() : all,
        reducer.model().group, on_cpu);
  }
  core.placement->regroup(core, core.groups);
}

}  // namespace costep::detail
