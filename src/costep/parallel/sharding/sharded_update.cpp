#include "costep/parallel/sharding/sharded_update.h"

#include <ATen/ops/from_blob.h>
#include <c10/util/hash.h>
#include <c10/util/strides.h>

#include "costep/parallel/agreement.h"
#include "costep/parallel/ddp/replica_check.h"

namespace costep::detail {

at::Tensor averaged_gradient(const Shard& shard, int rank) {
  const at::Tensor& grad = shard.trainable.param.grad();
  return grad.defined() ? shard.run_of(grad, rank) : at::Tensor();
}

void ShardedUpdate::add(const Trainable& trainable, const ParamGroup& group,
                        std::size_t index) {
  const at::Tensor& param = trainable.param;
  const ErasedRule& rule = group.rule.erased();
  if (trainable.sparse_dim > 0 || rule.sparse == Sparse::kRowsOnly ||
      (rule.is_whole && param.numel() == 0)) {
    return;
  }
  Shard& shard = shards_.emplace_back(Shard{trainable, {}, index});
  if (rule.is_whole || may_dither(group)) {
    const c10::DimVector dense = c10::contiguous_strides(trainable.sizes);
    shard.trainable.strides.assign(dense.begin(), dense.end());
  }
  if (rule.is_whole) {
    shard.whole_rule = group.rule;
  } else {
    shard.bounds = partition_.by_element(
        param.numel(), group.state_dtype == at::kChar
                           ? kernels::kBlock
                           : kLineBytes / param.element_size());
  }
}

void ShardedUpdate::choose_owners() {
  // Frozen parameters may never cost anything, so they are evened out apart.
  Partition of_frozen(channel_.size());
  for (const bool trains : {true, false}) {
    std::vector<Shard*> unowned;
    std::vector<std::int64_t> costs;
    for (Shard& shard : shards_) {
      if (shard.bounds.empty() && shard.whole_rule &&
          shard.trainable.param.requires_grad() == trains) {
        unowned.push_back(&shard);
        costs.push_back(1 + std::llround(shard.whole_rule->erased().cost(
                                shard.trainable.sizes)));
      }
    }
    const auto owners = (trains ? partition_ : of_frozen).by_tensor(costs);
    for (std::size_t i = 0; i < owners.size(); ++i) {
      unowned[i]->bounds =
          partition_.all_to(owners[i], unowned[i]->trainable.param.numel());
    }
  }
}

const Shard* ShardedUpdate::misfit(const OptimizerCore& core) const {
  const auto found = std::ranges::find_if(shards_, [&](const Shard& shard) {
    return !shard.suits(group_of(core.groups, shard.index));
  });
  return found != shards_.end() ? &*found : nullptr;
}

const Shard* ShardedUpdate::find(std::size_t index) const {
  const auto at = std::ranges::lower_bound(shards_, index, {}, &Shard::index);
  return at != shards_.end() && at->index == index ? &*at : nullptr;
}

std::uint64_t ShardedUpdate::history(const OptimizerCore& core) const {
  core.kernels.settle();
  std::size_t hash = 0;
  for (const Shard& shard : shards_) {
    const ParamState& state = core.states[shard.index];
    const auto slots = std::ranges::count_if(state.slots, &at::Tensor::defined);
    hash = c10::get_hash(hash, state.steps(), slots);
  }
  return hash;
}

std::uint64_t ShardedUpdate::gradients_set() const {
  std::size_t hash = 0;
  for (const Shard& each : shards_) {
    hash = c10::get_hash(hash, each.trainable.param.grad().defined());
  }
  return hash;
}

std::uint64_t ShardedUpdate::fingerprint(const OptimizerCore& core,
                                         const Settings& settings) const {
  return c10::get_hash(settings.hash(), gradients_set(), history(core));
}

bool ShardedUpdate::compare(std::uint64_t hash, int& flags) const {
  for (const Shard& shard : shards_) {
    if (shard.trainable.param.is_cpu() && shard.alike != shard.now()) {
      flags |= kWritten;
    }
  }
  const auto own = static_cast<std::int64_t>(hash << 4 | flags);
  bool same = true;
  for (const std::int64_t each :
       blame_uneven_inputs([&] { return gather_numbers(channel_, own); })) {
    flags |= each & 15;
    same &= each >> 4 == own >> 4;
  }
  return same;
}

std::optional<std::string> ShardedUpdate::compare_written() {
  std::vector<Trainable> weights;
  for (const Shard& shard : shards_) {
    const at::Tensor& param = shard.trainable.param;
    if (param.is_cpu() && (param.requires_grad() || param.grad().defined())) {
      weights.push_back(shard.trainable);
    }
  }
  auto error = compare_weights(channel_, weights);
  for (Shard& shard : shards_) {
    shard.alike = error ? shard.alike : shard.now();
  }
  return error;
}

void ShardedUpdate::agree(std::uint64_t hash, const Settings& settings) {
  int flags = 0;
  if (!compare(hash, flags)) {
    settings.require_same(channel_);
    refuse(all_equal(channel_, gradients_set())
               ? kStatesDiffer
               : "the ranks have gradients for different parameters; a sharded "
                 "optimizer needs averaged ones, as DistributedDataParallel "
                 "leaves, and all ranks must drop the same");
  }
  if (const auto error = flags != 0 ? compare_written() : std::nullopt) {
    refuse(*error);
  }
}

void ShardedUpdate::cut_state(OptimizerCore& core) {
  if (const Shard* shard = misfit(core)) {
    refuse("'", shard->trainable.name,
           "' was sharded for another state_dtype, stochastic_rounding or "
           "reshape; give those to the optimizer when you make it");
  }
  for (const Shard& shard : shards_) {
    ParamState& state = core.states[shard.index];
    // State in 8 bits may be cut only where its group's options said so.
    if (const at::Tensor& first = state.slots[0];
        whole_ && first.defined() && first.scalar_type() == at::kChar &&
        view() == View::kLent) {
      state = state.completed(group_of(core.groups, shard.index),
                              shard.trainable.param, shard.index);
    }
    shard.cut(state, channel_.rank(), whole_);
  }
  for (auto& [index, parked] : std::exchange(parked_, {})) {
    const StateMode mode;
    const auto olds = parked.per_element();
    for (auto old = olds.begin();
         at::Tensor* run : core.states[index].per_element()) {
      if (const at::Tensor& kept = **old++; kept.defined() && run->defined() &&
                                            kept.dtype() == run->dtype() &&
                                            kept.sizes() == run->sizes()) {
        *run = kept.copy_(*run);
      }
    }
  }
  whole_ = false;
}

StepResult ShardedUpdate::update(OptimizerCore& core, const Settings& settings,
                                 GradientSource source, bool measures_whole,
                                 c10::function_ref<void()> updated) try {
  const c10::NoGradGuard no_grad;
  Step step(core.kernels, core.states.size());
  std::vector<Shard*> written;
  std::vector<Gradient> runs;
  std::vector<Gradient> wholes;
  auto shard = shards_.begin();
  for_each_param(settings.groups(), [&](const ParamGroup& group,
                                        std::size_t index, const auto& param) {
    const bool divided = shard != shards_.end() && shard->index == index;
    if (param.grad().defined() && (!divided || measures_whole)) {
      wholes.push_back({&group, param.grad(), index});
    }
    const at::Tensor run =
        divided ? source(*shard, channel_.rank()) : at::Tensor();
    if (param.grad().defined() && !divided) {
      step.add(group, index, param, param.grad(), core.states[index]);
    } else if (run.defined()) {
      written.emplace_back(&*shard)->open(channel_.rank());
      step.add(group, index, shard->own, run, core.states[index],
               &shard->own_run);
      runs.push_back({&group, run});
    }
    shard += divided ? 1 : 0;
  });
  const auto measure = [&](double scale, Measured measured) {
    SquaredNorms sum;
    if (!measures_whole) {
      sum = squared_norms(core.kernels, runs, scale, measured);
      channel_.all_reduce(at::from_blob(&sum, {2}, at::kDouble));
    }
    const auto rest = squared_norms(core.kernels, wholes, scale, measured);
    return SquaredNorms{sum.clipped + rest.clipped, sum.other + rest.other};
  };
  const StepResult result = step.run(settings.options(), measure);
  if (updated) {
    updated();
  }
  written.resize(result.skipped ? 0 : written.size());
  publisher_.publish(written);
  std::ranges::for_each(written, &Shard::close);
  return result;
} catch (...) {
  // The peers are updating their runs, and would wait for this rank's.
  channel_.abort(message_of(std::current_exception()));
  throw;
}

StepResult ShardedUpdate::agree_and_update(OptimizerCore& core,
                                           const Settings& settings,
                                           GradientSource source) {
  agree(fingerprint(core, settings), settings);
  if (settings.overflowed()) {
    return {.skipped = true};
  }
  cut_state(core);
  return update(core, settings, source);
}

void ShardedUpdate::consolidate(OptimizerCore& core, std::optional<int> to) {
  if (to && (*to < 0 || *to >= channel_.size())) {
    refuse("consolidate_state_dict: there is no rank ", *to, " among ",
           channel_.size());
  }
  settle(core);
  require_agreement(channel_, "consolidate_state_dict needs one destination",
                    {to ? c10::str("rank ", *to) : "every rank"});
  if (!all_equal(channel_, history(core))) {
    refuse(kStatesDiffer);
  }
  const StateMode mode;
  const bool receives = !to || *to == channel_.rank();
  for (const Shard& shard : shards_) {
    ParamState state = core.states[shard.index].with_own_counters();
    shard.cut(state, channel_.rank());
    shard.for_each_tensor(
        state, [&](int, at::Tensor& tensor, const Shard& form) {
          const at::Tensor run = tensor;
          const auto runs =
              receives ? form.runs_of(tensor = form.empty(run.options()))
                       : std::vector<at::Tensor>();
          to ? channel_.gather(runs, run, *to) : channel_.all_gather(runs, run);
        });
    if (receives && view() == View::kOwnPart) {
      parked_[shard.index] = core.states[shard.index];
    }
    if (receives) {
      core.states[shard.index] = std::move(state);
    }
  }
  whole_ |= receives;
}

std::optional<StateShard> ShardedUpdate::shard_of(const OptimizerCore& core,
                                                  std::size_t index) const {
  const Shard* shard = find(index);
  if (shard == nullptr) {
    return std::nullopt;
  }
  const int rank = channel_.rank();
  StateShard own{shard->run(rank), core.states[index]};
  shard->cut(own.state, rank);
  return own;
}

void ShardedUpdate::require_local_update(OptimizerCore& /*core*/) {
  refuse("this optimizer is ", description(),
         ", so it updates a shard, with gradients only from backward; local "
         "SGD and apply_gradients() need each rank to update its whole model");
}

}  // namespace costep::detail
