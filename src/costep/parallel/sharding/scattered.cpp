// Fusing with shard_gradients or in_backward. Each bucket is reduce-scattered
// while backward runs, so a rank has only its own runs of the average, and
// `.grad` is sealed between passes.
//
// In backward, the update and the publishing follow each reduce-scatter at
// once. They write the new weights into the bucket, which is free by then. The
// parameters get them when the pass ends, so that all of it sees the old ones.
// On one host that copy costs more than the overlap saves, so there the whole
// update waits for the end of the pass.

#include <ATen/ops/zeros.h>

#include <map>

#include "costep/base/streams.h"
#include "costep/parallel/sharding/fuse.h"
#include "costep/parallel/sharding/reduce_scatter.h"
#include "costep/parallel/sharding/seals.h"
#include "costep/parallel/sharding/sharded_update.h"

namespace costep::detail {
namespace {

class Scattered final : public ShardedUpdate, public Destination {
 public:
  Scattered(std::shared_ptr<Reducer> reducer, const Fusion& fusion);

  // The optimizer's side.

  Kind kind() const override {
    return is_unattended() ? Kind::kUnattended : Kind::kScattered;
  }
  View view() const override { return whole_ ? View::kWhole : View::kHidden; }
  void settle(OptimizerCore& /*core*/) override { reducer_->settle(); }
  StepResult step(OptimizerCore& core, const StepOptions& options) override;
  void forget_gradients(OptimizerCore& core) override;
  std::shared_ptr<Placement> leave(OptimizerCore& core) override;

  // The reducer's side.

  void adopt(const Buckets& buckets) override;
  void before_gradient() override { seals_->unseal(); }
  void begin_pass(const Pass& pass) override;
  bool take(Bucket& bucket) override;
  void reduce(const Bucket& bucket, const Group& channel) override;
  const at::Tensor& flags_of(const Bucket& bucket) const override {
    return scatters_.at(bucket.index).flags();
  }
  bool can_drop_pass() const override { return !updating_; }
  void end_pass() override;
  bool is_unattended() const override { return timing_ == Timing::kUnattended; }

  std::vector<at::Tensor> params;  // of the shards
  std::size_t owner = 0;           // its number in the reducer

 private:
  /// What the last backward pass has left for step().
  enum class Stage : std::uint8_t { kIdle, kReduced, kUpdated };

  /// Ends an update that has run bucket by bucket.
  void finish_overlapped(OptimizerCore& core);

  void drop_gradients() const {
    for (const at::Tensor& param : params_of(core_.lock()->groups)) {
      param.mutable_grad().reset();
    }
  }

  std::shared_ptr<Reducer> reducer_;
  std::weak_ptr<OptimizerCore> core_;
  std::shared_ptr<Placement> former_;
  Timing timing_;
  std::int64_t period_;
  PassCallbacks callbacks_;
  std::optional<Seals> seals_;
  std::map<std::size_t, ReduceScatter> scatters_;  // by bucket

  /// By parameter: its bucket's, and its number in that.
  std::vector<std::pair<const ReduceScatter*, std::size_t>> sources_;

  Stage stage_ = Stage::kIdle;
  std::int64_t passes_ = 0;  // since the last update
  Pass pass_;

  // Of an update in backward.
  bool overlaps_ = true;
  std::optional<Settings> updating_;
  std::optional<std::uint64_t> to_agree_on_;  // before the first bucket's
  std::uint64_t updated_with_ = 0;
  std::vector<Shard*> written_;
};

Scattered::Scattered(std::shared_ptr<Reducer> reducer, const Fusion& fusion)
    : ShardedUpdate(reducer->channel()),
      reducer_(std::move(reducer)),
      core_(fusion.core),
      former_(fusion.core->placement),
      timing_(fusion.timing),
      period_(fusion.period),
      callbacks_(fusion.callbacks),
      sources_(fusion.core->states.size()) {
  fusion.core->for_each_param(
      [&](const ParamGroup& group, std::size_t index, const at::Tensor& param) {
        if (const Trainable* trainable = reducer_->find(param)) {
          add(*trainable, group, index);
        }
      });
  choose_owners();
  for (const Shard& shard : shards_) {
    params.push_back(shard.trainable.param);
  }
  seals_.emplace(params);
  overlaps_ = !channel_.shares_memory() ||
              !std::ranges::all_of(params, &at::Tensor::is_cpu);
}

StepResult Scattered::step(OptimizerCore& core, const StepOptions& options) {
  reducer_->check_in_use();
  reducer_->settle();
  Settings settings(core.groups, options);
  if (timing_ != Timing::kInStep &&
      settings.hash() != Settings(core.groups, {}).hash()) {
    refuse(
        "with in_backward the update runs before it can be given a gradient "
        "scale or norm; fuse the optimizer without in_backward");
  }
  for (std::size_t i = 0; stage_ != Stage::kIdle && i < params.size(); ++i) {
    if (stage_ == Stage::kUpdated && !params[i].grad().defined()) {
      stage_ = Stage::kIdle;
      drop_gradients();
      refuse("the .grad of '", shards_[i].trainable.name,
             "' was dropped before step(), but with in_backward the update had "
             "already run and cannot be skipped");
    }
    if (seals_->is_replaced(i)) {
      refuse("the sealed .grad of '", shards_[i].trainable.name,
             "' was replaced or written between backward() and step(); to edit "
             "gradients, fuse the optimizer without shard_gradients and "
             "in_backward");
    }
  }
  if (stage_ == Stage::kUpdated) {
    stage_ = Stage::kIdle;
    drop_gradients();
    if (settings.hash() != updated_with_) {
      refuse(
          "the optimizer's options changed between backward() and step(), "
          "but with in_backward the update had already run; set them before "
          "backward()");
    }
    return {};
  }
  if (is_unattended() && passes_ == 0 && stage_ == Stage::kIdle) {
    return {};
  }
  if (stage_ == Stage::kIdle) {
    reducer_->flush();
  }
  const Quorum quorum = reducer_->joiner().announce(&core);
  settings.share(channel_, quorum);
  share_weights(channel_, quorum, params);
  StepResult result =
      agree_and_update(core, settings, [&](const Shard& shard, int) {
        const auto [scatter, member] = sources_[shard.index];
        return shard.trainable.param.grad().defined()
                   ? scatter->gradient(member)
                   : at::Tensor();
      });
  stage_ = Stage::kIdle;
  passes_ = 0;
  if (timing_ != Timing::kInStep) {
    drop_gradients();
  }
  return result;
}

void Scattered::forget_gradients(OptimizerCore& /*core*/) {
  reducer_->settle();
  seals_->unseal();
  passes_ = 0;
  if (std::exchange(stage_, Stage::kIdle) == Stage::kUpdated) {
    refuse(
        "zero_grad() came before step(), but with in_backward the update had "
        "already run and cannot be skipped");
  }
}

std::shared_ptr<Placement> Scattered::leave(OptimizerCore& core) {
  try {
    consolidate(core, std::nullopt);
  } catch (const CommError&) {
    callbacks_ = {};  // no pass can follow, and they may own the optimizer
    reducer_->joiner().withdraw(&core);
    throw;
  }
  seals_->unseal();
  reducer_->joiner().withdraw(&core);
  reducer_->release(owner);
  if (!reducer_->is_retired()) {
    reducer_->flush();  // so that `.grad` is the average again
  }
  if (former_) {
    former_->adopt_state(core, /*whole=*/true);
  }
  return former_;
}

void Scattered::adopt(const Buckets& buckets) {
  std::unordered_map<const void*, Shard*> by_param;
  for (Shard& shard : shards_) {
    by_param.emplace(shard.trainable.param.unsafeGetTensorImpl(), &shard);
  }
  scatters_.clear();
  for (const auto& bucket : buckets) {
    std::vector<Shard*> shards;
    for (const Bucket::Member& member : bucket->members) {
      shards.push_back(
          by_param.at(member.trainable.param.unsafeGetTensorImpl()));
    }
    const auto [entry, added] = scatters_.try_emplace(
        bucket->index, bucket, shards, channel_, reducer_->compression());
    for (std::size_t m = 0; m < shards.size(); ++m) {
      sources_[shards[m]->index] = {&entry->second, m};
    }
  }
  std::unordered_map<c10::Device, std::int64_t> most;
  for (const auto& [index, scatter] : scatters_) {
    std::int64_t& bytes = most[scatter.flags().device()];
    bytes = std::max(bytes, scatter.packed_bytes());
  }
  for (const auto& [device, bytes] : most) {
    const at::Tensor room =
        at::zeros({bytes}, at::device(device).dtype(at::kByte));
    for (auto& [index, scatter] : scatters_) {
      if (scatter.packed_bytes() > 0 && scatter.flags().device() == device) {
        scatter.pack_in(room);
      }
    }
  }
}

void Scattered::begin_pass(const Pass& pass) {
  seals_->begin_pass();
  pass_ = pass;
  updating_.reset();
  if (pass.is_flush) {
    return;
  }
  if (std::exchange(stage_, Stage::kIdle) == Stage::kUpdated) {
    refuse(
        "with in_backward each backward() updates the weights, and step() "
        "must follow it; to accumulate gradients, run the earlier passes "
        "under no_sync()");
  }
  if (period_ > 1 && reducer_->joiner().options.enabled) {
    refuse(
        "a rank without inputs cannot count accumulation_steps; under join(), "
        "accumulate with no_sync()");
  }
  const auto core = core_.lock();
  if (++passes_ < period_ || !core || !pass.quorum ||
      timing_ == Timing::kInStep) {
    return;
  }
  callbacks_.before();
  const std::scoped_lock lock(core->mutex);
  refuse_clipping(core->groups);
  cut_state(*core);
  updating_.emplace(core->groups, StepOptions());
  updating_->share(reducer_->channel(), *pass.quorum);
  share_weights(channel_, *pass.quorum, params);
  updated_with_ = updating_->hash();
  to_agree_on_ = updated_with_ ^ history(*core);
  written_.clear();
}

bool Scattered::take(Bucket& bucket) {
  for (std::size_t m = 0; updating_ && m < bucket.members.size(); ++m) {
    bucket.members[m].trainable.param.mutable_grad().reset();
  }
  return updating_ || pass_.is_flush || timing_ == Timing::kInStep;
}

void Scattered::reduce(const Bucket& bucket, const Group& channel) {
  const ReduceScatter& scatter = scatters_.at(bucket.index);
  scatter.run(channel, pass_.quorum->weight);
  const auto core = updating_ && overlaps_ ? core_.lock() : nullptr;
  if (!core) {
    return;
  }
  const std::scoped_lock lock(core->mutex);
  if (const auto hash = std::exchange(to_agree_on_, {})) {
    agree(*hash, *updating_);
  }
  Step step(core->kernels, bucket.members.size());
  const std::size_t first = written_.size();
  for (std::size_t m = 0; m < bucket.members.size(); ++m) {
    if (const at::Tensor run = scatter.gradient(m); run.defined()) {
      Shard& shard = *written_.emplace_back(scatter.shards()[m]);
      const at::Tensor& view = bucket.members[m].view;
      const at::TensorOptions options = shard.trainable.param.options();
      shard.open(channel.rank(),
                 view.dtype() == options.dtype() ? view : shard.empty(options));
      step.add(group_of(updating_->groups(), shard.index), shard.index,
               shard.own, run, core->states[shard.index], &shard.own_run);
    }
  }
  step.run({});
  publisher_.publish(std::span(written_).subspan(first));
}

void Scattered::finish_overlapped(OptimizerCore& core) {
  for (Shard* shard : written_) {
    shard->close();
    // On a GPU, the side stream has created this state.
    for (at::Tensor* run : core.states[shard->index].per_element()) {
      if (run->defined() && !run->is_cpu()) {
        record_use(*run, current_stream(run->device()));
      }
    }
  }
  core.plan(updating_->groups()).run({});  // the sparse gradients are left
}

void Scattered::end_pass() {
  if (const auto core = updating_ ? core_.lock() : nullptr) {
    std::unique_lock lock(core->mutex);
    if (overlaps_) {
      finish_overlapped(*core);
    } else {
      agree(*to_agree_on_, *updating_);
      update(*core, *updating_, [&](const Shard& shard, int) {
        const auto [scatter, member] = sources_[shard.index];
        return scatter->gradient(member);
      });
    }
    lock.unlock();
    drop_gradients();
    passes_ = 0;
    callbacks_.after();
    if (is_unattended() || !pass_.quorum->here) {
      return;
    }
    stage_ = Stage::kUpdated;
  } else if (pass_.quorum && stage_ != Stage::kUpdated &&
             (pass_.is_flush || timing_ == Timing::kInStep)) {
    stage_ = Stage::kReduced;
  }
  seals_->seal();
}

}  // namespace

void place_scattered(const std::shared_ptr<Reducer>& reducer,
                     const Fusion& fusion) {
  OptimizerCore& core = *fusion.core;
  if (core.placement) {
    core.placement->consolidate(core, std::nullopt);
  }
  const auto scattered = std::make_shared<Scattered>(reducer, fusion);
  scattered->owner = reducer->assign(scattered->params, scattered);
  core.placement = scattered;
}

}  // namespace costep::detail
