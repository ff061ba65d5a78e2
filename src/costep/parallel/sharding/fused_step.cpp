#include "costep/parallel/sharding/fused_step.h"

#include <unordered_map>

#include "costep/parallel/sharding/settings.h"

namespace costep::detail {
namespace {

void drop_gradients(std::span<Shard* const> shards) {
  for (const Shard* shard : shards) {
    shard->trainable.param.mutable_grad().reset();
  }
}

void drop_gradients(std::span<const Division::Whole> wholes) {
  for (const Division::Whole& whole : wholes) {
    whole.param.mutable_grad().reset();
  }
}

}  // namespace

FusedStep::FusedStep(std::shared_ptr<Reducer> reducer, const Fusion& fusion,
                     Division division)
    : Sharded(reducer->channel(), *fusion.core, std::move(division)),
      reducer_(std::move(reducer)),
      core_(fusion.core),
      timing_(fusion.timing),
      period_(fusion.period),
      callbacks_(fusion.callbacks),
      routes_(fusion.core->states.size()) {}

// The optimizer's side.

StepResult FusedStep::step(OptimizerCore& core, const StepOptions& options) {
  reducer_->check_in_use();
  reducer_->settle();
  if (timing_ != Timing::kInStep &&
      (options.loss_scale || options.grad_scale != 1)) {
    refuse(
        "with in_backward the update runs before it can be given a gradient "
        "scale; fuse the optimizer without in_backward");
  }
  if (stage_ == Stage::kUpdated) {
    stage_ = Stage::kIdle;
    if (fingerprint(core.groups, {}) != updated_with_) {
      refuse(
          "the optimizer's options changed between backward() and step(), "
          "but with in_backward the update had already run; set them before "
          "backward()");
    }
    return {};
  }
  if (is_unattended() && passes_ == 0) {
    return {};
  }
  refuse_outsiders(core);
  if (stage_ == Stage::kReduced) {
    refuse_edits();
  }
  const Event event{
      stage_ == Stage::kReduced ? Event::kStep : Event::kFlushingStep, owner_};
  return run_step(core, options,
                  reducer_->join_state().form_quorum(channel(), event));
}

void FusedStep::shadow_step(const Quorum& quorum) {
  if (const auto core = core_.lock()) {
    callbacks_.before();
    {
      const std::scoped_lock lock(core->mutex);
      run_step(*core, {}, quorum);
    }
    callbacks_.after();
  }
}

StepResult FusedStep::run_step(OptimizerCore& core, StepOptions options,
                               const Quorum& quorum) {
  gather_strays();
  quorum_ = quorum;
  borrowed_ = borrow_settings(channel(), quorum, core.groups, options);
  if (quorum.event.kind == Event::kFlushingStep) {
    reducer_->flush(owner_, quorum, /*average_rest=*/!wholes().empty());
    for (const auto& [index, exchange] : exchanges_) {
      exchange.scatter_gradients(channel());
    }
  }
  Update all = plan(core, shards(), options);
  all.wholes = true;
  blame_uneven_inputs([&] { meet(all.groups, options); });
  const StepResult result = update(core, all);
  stage_ = Stage::kIdle;
  passes_ = 0;
  if (!result.skipped) {
    bump_versions(shards());
  }
  if (timing_ != Timing::kInStep) {
    drop_gradients(shards());
    drop_gradients(wholes());
  }
  return result;
}

void FusedStep::forget_gradients(OptimizerCore& /*core*/) {
  reducer_->settle();
  passes_ = 0;
  if (std::exchange(stage_, Stage::kIdle) == Stage::kUpdated) {
    refuse(
        "zero_grad() came before step(), but with in_backward the update had "
        "already run and cannot be skipped");
  }
}

bool FusedStep::leave_backward(OptimizerCore& core) {
  if (!is_unattended()) {
    return false;
  }
  try {
    consolidate(core, std::nullopt);
  } catch (const CommError&) {
    callbacks_ = {};  // no pass can follow, and they may own the optimizer
    throw;
  }
  return true;
}

// Whoever loads state loads weights too, which is no other optimizer's step.

void FusedStep::adopt_state(OptimizerCore& core) {
  Sharded::adopt_state(core);
  seen_.clear();
}

void FusedStep::adopt_shards(OptimizerCore& core,
                             std::vector<ParamState> states) {
  Sharded::adopt_shards(core, std::move(states));
  seen_.clear();
}

// The reducer's side.

void FusedStep::adopt(const Buckets& buckets) {
  std::unordered_map<const void*, Shard*> by_param;
  for (Shard* shard : shards()) {
    by_param.emplace(shard->trainable.param.unsafeGetTensorImpl(), shard);
  }
  exchanges_.clear();
  if (stage_ == Stage::kReduced) {
    stage_ = Stage::kIdle;
  }
  for (const auto& bucket : buckets) {
    std::vector<Shard*> members;
    for (const Bucket::Member& member : bucket->members) {
      members.push_back(
          by_param.at(member.trainable.param.unsafeGetTensorImpl()));
    }
    const auto [entry, added] =
        exchanges_.try_emplace(bucket->index, bucket, members, channel(),
                               reducer_->compression(), reads_in_place());
    for (std::size_t m = 0; m < members.size(); ++m) {
      routes_[members[m]->index] = {&entry->second, m};
    }
  }
}

void FusedStep::begin_pass(const std::optional<Quorum>& quorum) {
  const Stage left = std::exchange(stage_, Stage::kIdle);
  if (left == Stage::kUpdated) {
    refuse(
        "with in_backward each backward() updates the weights, and step() "
        "must follow it; to accumulate gradients, run the earlier passes "
        "under no_sync()");
  }
  if (left == Stage::kReduced) {
    refuse_other_optimizer();
  }
  if (period_ > 1 && reducer_->join_state().enabled) {
    refuse(
        "a rank without inputs cannot count accumulation_steps; under join(), "
        "accumulate with no_sync()");
  }
  ++passes_;
  met_ = false;
  const auto core = core_.lock();
  updating_ =
      core && quorum && timing_ != Timing::kInStep && passes_ >= period_;
  if (updating_) {
    callbacks_.before();
    const std::scoped_lock lock(core->mutex);
    refuse_clipping(core->groups);
    refuse_outsiders(*core);
    gather_strays();
    StepOptions none;
    quorum_ = *quorum;
    borrowed_ = borrow_settings(channel(), *quorum, core->groups, none);
    updated_with_ = fingerprint(core->groups, none);
  }
}

bool FusedStep::take(Bucket& bucket) {
  if (updating_) {
    // Peers may write these weights from now on. Should the rest of this pass
    // want them, autograd must raise.
    bump_versions(exchange_of(bucket).shards());
    drop_gradients(exchange_of(bucket).shards());
  }
  return updating_ || (timing_ == Timing::kInStep && !reads_in_place());
}

void FusedStep::reduce(const Bucket& bucket, const Group& channel) {
  const Exchange& exchange = exchange_of(bucket);
  exchange.scatter_gradients(channel);
  if (const auto core = updating_ ? core_.lock() : nullptr) {
    const std::scoped_lock lock(core->mutex);
    const Update part = plan(*core, exchange.shards(), {});
    if (!std::exchange(met_, true) || writes_in_place()) {
      meet(part.groups, {});
    }
    update(*core, part);
  }
}

void FusedStep::end_pass() {
  if (timing_ == Timing::kInStep) {
    stage_ = Stage::kReduced;
    seen_.clear();
    for (const Shard* shard : shards()) {
      const at::Tensor& param = shard->trainable.param;
      seen_.push_back(
          {param._version(), param.const_data_ptr(), sample_of(shard->home)});
    }
  }
  const auto core = updating_ ? core_.lock() : nullptr;
  if (!core) {
    return;
  }
  for (Shard* shard : shards()) {
    shard->share_new_state();
  }
  if (!wholes().empty()) {
    const std::scoped_lock lock(core->mutex);
    Update rest = plan(*core, {}, {});
    rest.wholes = true;
    meet(rest.groups, {});
    update(*core, rest);
    drop_gradients(wholes());
  }
  passes_ = 0;
  if (quorum_.here && !is_unattended()) {
    stage_ = Stage::kUpdated;
  }
  callbacks_.after();
}

// What both sides use.

Sharded::Source FusedStep::source_of(const Shard& shard) const {
  const auto [exchange, member] = routes_[shard.index];
  return {exchange->gradient(member), exchange->copies()};
}

bool FusedStep::reads_in_place() const {
  return writes_in_place() && !reducer_->compression();
}

const Exchange& FusedStep::exchange_of(const Bucket& bucket) const {
  return exchanges_.at(bucket.index);
}

Sharded::Update FusedStep::plan(const OptimizerCore& core,
                                std::span<Shard* const> shards,
                                const StepOptions& options) const {
  const bool sums = !exchanges_.empty() && exchanges_.begin()->second.sums();
  return {.groups = borrowed_.empty() ? core.groups : borrowed_,
          .options = options,
          .shards = shards,
          .factor = quorum_.weight / (sums ? channel().size() : 1)};
}

/// Refuses a gradient on a parameter that was frozen at the fusing.
void FusedStep::refuse_outsiders(const OptimizerCore& core) const {
  auto shard = shards().begin();
  auto whole = wholes().begin();
  core.for_each_param(
      [&](const ParamGroup&, std::size_t index, const at::Tensor& param) {
        if (shard != shards().end() && (*shard)->index == index) {
          ++shard;
        } else if (whole != wholes().end() && whole->index == index) {
          ++whole;
        } else if (param.grad().defined()) {
          refuse("parameter ", index,
                 " has a gradient, but was frozen when the optimizer was "
                 "fused");
        }
      });
}

void FusedStep::refuse_edits() const {
  for (const auto& [index, exchange] : exchanges_) {
    const Bucket& bucket = exchange.bucket();
    for (std::size_t m = 0; m < bucket.members.size(); ++m) {
      if (!bucket.is_untouched(m)) {
        refuse("the gradient of '", bucket.members[m].trainable.name,
               "' was changed between backward() and a fused step(), when it "
               "holds only this rank's share; to clip, give the optimizer "
               "max_grad_norm, and to scale the loss, use costep's GradScaler");
      }
    }
  }
}

/// Refuses if the weights that had a gradient have changed without our step():
/// all by their versions, or most by their samples, which can miss a change.
void FusedStep::refuse_other_optimizer() const {
  const Shard* changed = nullptr;
  std::size_t present = 0;
  std::size_t bumped = 0;
  std::size_t overwritten = 0;
  for (std::size_t i = 0; i < seen_.size(); ++i) {
    const Shard* shard = shards()[i];
    const auto [exchange, member] = routes_[shard->index];
    if (!exchange->bucket().members[member].present) {
      continue;
    }
    ++present;
    const at::Tensor& param = shard->trainable.param;
    if (param._version() != seen_[i].version) {
      ++bumped;
      changed = shard;
    } else if (param.const_data_ptr() != seen_[i].address ||
               sample_of(shard->home) != seen_[i].sample) {
      ++overwritten;
      changed = shard;
    }
  }
  const bool most = overwritten > 0 && 2 * (bumped + overwritten) > present;
  if (changed != nullptr && (bumped == present || most)) {
    refuse("'", changed->trainable.name,
           "' belongs to a fused optimizer, but something else has changed it "
           "since backward(). Its .grad is not averaged, so call "
           "unfuse_optimizer() before using another optimizer. To clamp or "
           "load weights, first call the fused optimizer's zero_grad()");
  }
}

}  // namespace costep::detail
