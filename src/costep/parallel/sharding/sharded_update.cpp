#include "costep/parallel/sharding/sharded_update.h"

#include <ATen/ops/from_blob.h>
#include <c10/util/hash.h>

#include "costep/optim/inspect.h"
#include "costep/parallel/agreement.h"

namespace costep::detail {

at::Tensor averaged_gradient(const Shard& shard, int rank) {
  const at::Tensor& grad = shard.trainable.param.grad();
  return grad.defined() ? shard.run_of(grad, rank) : at::Tensor();
}

bool can_divide(const ParamGroup& group, const Trainable& trainable) {
  return trainable.sparse_dim == 0 &&
         group.rule.erased().sparse != Sparse::kRowsOnly;
}

std::string describe(const ParamGroup& group, std::size_t number,
                     const Trainable& trainable) {
  return c10::str(describe(trainable), ", under ", group.rule.name(),
                  " in group ", number);
}

void ShardedUpdate::add(const Trainable& trainable, std::size_t group,
                        std::size_t index) {
  const at::Tensor& param = trainable.param;
  shards_.push_back(
      {trainable, param.sizes().vec(),
       partition_.by_element(param.numel(), kLineBytes / param.element_size()),
       group, index});
}

std::vector<int> ShardedUpdate::add_whole(
    std::span<const Trainable> trainables) {
  std::vector<std::int64_t> costs;
  for (const Trainable& each : trainables) {  // a frozen one has no state
    costs.push_back(each.param.requires_grad() ? each.param.nbytes() : 0);
  }
  std::vector<int> owners = partition_.by_tensor(costs);
  for (std::size_t i = 0; i < owners.size(); ++i) {
    const at::Tensor& param = trainables[i].param;
    Bounds bounds(channel_.size() + 1, param.numel());
    std::fill_n(bounds.begin(), owners[i] + 1, 0);
    shards_.push_back({trainables[i], param.sizes().vec(), bounds});
  }
  return owners;
}

const Shard* ShardedUpdate::find(std::size_t index) const {
  const auto at = std::ranges::lower_bound(shards_, index, {}, &Shard::index);
  return at != shards_.end() && at->index == index ? &*at : nullptr;
}

void ShardedUpdate::cut_state(OptimizerCore& core, bool whole) const {
  core.kernels.settle();
  for (const Shard& shard : shards_) {
    ParamState& state = core.states[shard.index];
    const auto is_uncut = [&](const at::Tensor* tensor) {
      return tensor->defined() && !shard.is_run(*tensor, channel_.rank());
    };
    if (whole || std::ranges::any_of(state.per_element(), is_uncut)) {
      state = shard.cut(state, channel_.rank(), whole);
    }
  }
}

std::uint64_t ShardedUpdate::gradients_set() const {
  std::size_t hash = 0;
  for (const Shard& shard : shards_) {
    const bool set = shard.trainable.param.grad().defined();
    hash = c10::hash_combine(hash, 2 * shard.index + (set ? 1 : 0));
  }
  return hash;
}

std::uint64_t ShardedUpdate::fingerprint(const OptimizerCore& core,
                                         const Settings& settings) const {
  return c10::get_hash(settings.hash(), gradients_set(), history_of(core));
}

void ShardedUpdate::refuse_difference(const Settings& settings) const {
  settings.require_same(channel_);
  refuse(all_equal(channel_, gradients_set())
             ? kStatesDiffer
             : "the ranks have gradients for different parameters; a sharded "
               "optimizer needs averaged ones, as DistributedDataParallel "
               "leaves, and all ranks must drop the same");
}

std::uint64_t ShardedUpdate::history_of(const OptimizerCore& core) const {
  core.kernels.settle();
  std::size_t hash = 0;
  for (const Shard& shard : shards_) {
    const ParamState& state = core.states[shard.index];
    hash =
        c10::get_hash(hash, state.steps(),
                      std::ranges::count_if(state.slots, &at::Tensor::defined));
  }
  return hash;
}

StepResult ShardedUpdate::step(OptimizerCore& core, const Settings& settings,
                               std::span<ShardedUpdate* const> updates,
                               GradientSource source, Norm norm,
                               c10::function_ref<void()> updated) try {
  const c10::NoGradGuard no_grad;
  Step step(core.kernels, core.states.size());
  std::vector<bool> divided(core.states.size());
  std::vector<std::vector<Shard*>> written(updates.size());
  std::vector<Gradient> runs;
  for (std::size_t u = 0; u < updates.size(); ++u) {
    const int rank = updates[u]->channel_.rank();
    for (Shard& shard : updates[u]->shards_) {
      divided[shard.index] = true;
      if (at::Tensor run = source(shard, rank); run.defined()) {
        const ParamGroup& group = settings.groups()[shard.group];
        shard.open(rank);
        step.add(group, shard.index, shard.own, run, core.states[shard.index]);
        written[u].push_back(&shard);
        runs.push_back({&group, std::move(run)});
      }
    }
  }
  std::vector<Gradient> wholes;
  for_each_param(settings.groups(), [&](const ParamGroup& group,
                                        std::size_t index, const auto& param) {
    if (param.grad().defined() && !divided[index]) {
      step.add(group, index, param, param.grad(), core.states[index]);
    }
    if (param.grad().defined() && (!divided[index] || norm == Norm::kOfWhole)) {
      wholes.push_back({&group, param.grad(), index});
    }
  });
  const auto measure = [&](double scale, Measured measured) {
    SquaredNorms sum;
    if (norm == Norm::kOfRuns) {
      sum = squared_norms(core.kernels, runs, scale, measured);
      updates.front()->channel_.all_reduce(
          at::from_blob(&sum, {2}, at::kDouble));
    }
    const auto rest = squared_norms(core.kernels, wholes, scale, measured);
    return SquaredNorms{sum.clipped + rest.clipped, sum.other + rest.other};
  };
  const StepResult result = step.run(settings.options(), measure);
  if (updated) {
    updated();
  }
  for (std::size_t u = 0; u < updates.size(); ++u) {
    written[u].resize(result.skipped ? 0 : written[u].size());
    updates[u]->publish(written[u]);
    std::ranges::for_each(written[u], &Shard::close);
  }
  return result;
} catch (...) {
  for (const ShardedUpdate* update : updates) {
    update->channel_.abort(message_of(std::current_exception()));
  }
  throw;
}

}  // namespace costep::detail
