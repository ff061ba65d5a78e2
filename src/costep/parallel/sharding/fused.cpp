// The default fusing, which gives the bits of an ordinary step.
//
// The wrapper averages gradients as it always does. In step() the ranks of a
// host then share out the work, in one HostGroup for each wrapper. That is
// sound only while they all have the same gradients, settings and state, so
// each step begins by comparing those:
//
// - Gradients are known to be alike after a pass that averaged them. After any
//   other, as under no_sync() or a hook, their checksums are compared. If they
//   differ the group dissolves, and each rank goes on with the whole state.
// - Whoever looks at the state is lent a copy of all of it, which the next step
//   takes back. If a rank has edited its copy, all compare checksums.

#include <c10/util/hash.h>

#include <list>

#include "costep/base/digest.h"
#include "costep/optim/gradients.h"
#include "costep/optim/overlap.h"
#include "costep/parallel/agreement.h"
#include "costep/parallel/sharding/placements.h"
#include "costep/parallel/sharding/shared_state.h"

namespace costep::detail {
namespace {

class HostGroup {
 public:
  explicit HostGroup(Reducer& wrapper)
      : wrapper(wrapper), update(wrapper.host_channel()) {}

  void lend(OptimizerCore& core) {
    if (!lent) {
      shared.read(update, core);
      lent = true;
      as_lent = digest_of_state(core);
    }
  }

  /// Whether the ranks can share this step. All of them call this.
  bool agrees(OptimizerCore& core, const Settings& settings) {
    constexpr std::int64_t kDoubt = 1;
    constexpr std::int64_t kEdited = 2;
    const std::int64_t average = wrapper.last_average();
    const auto own = static_cast<std::int64_t>(
        update.fingerprint(core, settings) << 2 |
        (average == 0 || average == stepped_on ? kDoubt : 0) |
        (lent && as_lent != digest_of_state(core) ? kEdited : 0));
    std::int64_t any = 0;
    bool same = true;
    blame_uneven_inputs([&] {
      for (const std::int64_t each : gather_numbers(update.channel(), own)) {
        any |= each;
        same &= each >> 2 == own >> 2;
      }
    });
    if ((any & kDoubt) != 0 &&
        !all_equal(update.channel(), digest_of_grads())) {
      return false;
    }
    if (!same) {
      update.refuse_difference(settings);
    }
    if ((any & kEdited) != 0) {
      lend(core);
      if (!all_equal(update.channel(), digest_of_state(core))) {
        refuse(kStatesDiffer);
      }
    }
    stepped_on = average;
    return true;
  }

  Reducer& wrapper;
  ShardedUpdate update;
  SharedState shared;
  bool lent = true;
  std::optional<std::uint64_t> as_lent;  // the digest of the unedited state
  std::int64_t stepped_on = 0;           // the last step's last_average()

 private:
  std::uint64_t digest_of_state(OptimizerCore& core) const {
    std::uint64_t digest = 0;
    for (const Shard& shard : update.shards()) {
      ParamState& state = core.states[shard.index];
      for (const at::Tensor* each : state.per_element()) {
        digest =
            digest_of(each->defined() ? shard.laid_out(*each) : *each, digest);
      }
      digest = digest_of(state.scalar, digest_of(state.step, digest));
    }
    return digest;
  }

  std::uint64_t digest_of_grads() const {
    std::uint64_t digest = 0;
    for (const Shard& shard : update.shards()) {
      const at::Tensor& grad = shard.trainable.param.grad();
      digest = digest_of(grad.defined() ? shard.laid_out(grad) : grad, digest);
    }
    return digest;
  }
};

class Fused final : public Placement,
                    public std::enable_shared_from_this<Fused> {
 public:
  Kind kind() const override { return Kind::kFused; }

  View view() const override {
    return hosts_.empty()                                  ? View::kWhole
           : std::ranges::all_of(hosts_, &HostGroup::lent) ? View::kLent
                                                           : View::kOnDemand;
  }

  void settle(OptimizerCore& core) override {
    for (HostGroup& host : hosts_) {
      host.lend(core);
    }
  }

  void adopt_state(OptimizerCore& /*core*/, bool /*whole*/) override {
    for (HostGroup& host : hosts_) {
      host.lent = true;
      host.as_lent.reset();
    }
  }

  void require_local_update(OptimizerCore& core) override {
    dissolve_if(core, [](const HostGroup&) { return true; });
  }

  void regroup(OptimizerCore& core,
               std::span<const ParamGroup> groups) override;
  StepResult step(OptimizerCore& core, const StepOptions& options) override;

  std::shared_ptr<Placement> leave(OptimizerCore& core) override {
    regroup(core, core.groups);
    return wrappers_.empty() ? nullptr : shared_from_this();
  }

 private:
  void dissolve_if(OptimizerCore& core, const auto& condition) {
    hosts_.remove_if([&](HostGroup& host) {
      const bool dissolves = condition(host);
      if (dissolves) {
        host.lend(core);
        apart_.push_back(host.wrapper.shared_from_this());
      }
      return dissolves;
    });
  }

  std::vector<std::shared_ptr<Reducer>> wrappers_;
  std::vector<std::shared_ptr<Reducer>> apart_;  // whose replicas may differ
  std::vector<std::size_t> sparse_;  // parameters that have had such a gradient
  std::list<HostGroup> hosts_;
};

void Fused::regroup(OptimizerCore& core, std::span<const ParamGroup> groups) {
  settle(core);
  hosts_.clear();
  const auto alive = std::exchange(wrappers_, {});
  const bool divides =
      std::ranges::all_of(params_of(groups), &at::Tensor::is_cpu);
  for_each_param(groups, [&](const ParamGroup& group, std::size_t index,
                             const at::Tensor& param) {
    const std::shared_ptr<Reducer> wrapper = wrapper_of(param);
    if (!wrapper || !wrapper->joiner().has(&core)) {
      return;
    }
    if (std::ranges::count(wrappers_, wrapper) == 0) {
      wrappers_.push_back(wrapper);
      if (divides && wrapper->host_channel().is_member() &&
          std::ranges::count(apart_, wrapper) == 0) {
        hosts_.emplace_back(*wrapper);
      }
    }
    for (HostGroup& host : hosts_) {
      if (&host.wrapper == wrapper.get() &&
          std::ranges::count(sparse_, index) == 0 &&
          can_divide(group, *wrapper->find(param))) {
        host.update.add(*wrapper->find(param), &group - groups.data(), index);
      }
    }
  });
}

StepResult Fused::step(OptimizerCore& core, const StepOptions& options) {
  if (std::ranges::any_of(wrappers_, &Reducer::is_retired)) {
    regroup(core, core.groups);
  }
  Reducer* joining = nullptr;
  for (const auto& wrapper : wrappers_) {
    wrapper->settle();
    if (wrapper->joiner().options.enabled) {
      joining = wrapper.get();
    }
  }
  if (hosts_.empty() && joining == nullptr) {
    return core.plan().run(options);
  }
  Settings settings(core.groups, options);
  if (joining != nullptr) {
    const Quorum quorum = joining->joiner().announce(&core);
    std::vector<at::Tensor> replicated;
    for (const at::Tensor& param : params_of(core.groups)) {
      if (joining->find(param) != nullptr) {
        replicated.push_back(param);
      } else if (!quorum.here) {
        param.mutable_grad().reset();
      }
    }
    settings.share(joining->channel(), quorum);
    share_gradients(joining->channel(), quorum, replicated);
  }

  // What an ordinary step would refuse must not fail the group.
  const std::size_t known = sparse_.size();
  core.for_each_param(
      [&](const ParamGroup& group, std::size_t index, const at::Tensor& param) {
        if (const at::Tensor& grad = param.grad(); grad.defined()) {
          check_gradient(group.rule.erased().name, index, param, grad);
          usable_gradient(group.rule.erased(), index, grad);
          if (grad.is_sparse() && std::ranges::count(sparse_, index) == 0) {
            sparse_.push_back(index);
          }
        }
      });
  if (sparse_.size() != known) {
    regroup(core, core.groups);
  }
  // Two owners would update the memory that distinct parameters share.
  const bool overlaps = find_overlap(params_of(core.groups)).has_value();
  dissolve_if(core, [&](HostGroup& host) {
    return overlaps || !host.agrees(core, settings);
  });
  if (settings.overflowed()) {
    return {.skipped = true};
  }
  std::vector<ShardedUpdate*> updates;
  for (HostGroup& host : hosts_) {
    host.shared.begin_writing(host.update.channel());
    host.update.cut_state(core, std::exchange(host.lent, false));
    updates.push_back(&host.update);
  }
  return ShardedUpdate::step(core, settings, updates, averaged_gradient,
                             ShardedUpdate::Norm::kOfWhole, [&] {
                               for (HostGroup& host : hosts_) {
                                 host.shared.end_writing(host.update, core);
                               }
                             });
}

}  // namespace

std::shared_ptr<Placement> make_fused() { return std::make_shared<Fused>(); }

}  // namespace costep::detail
