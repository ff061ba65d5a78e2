// With shared memory, an update is bracketed by two barriers. After the first,
// every rank's gradients are complete and none reads its weights any more.
// After the second, every weight has been written and no gradient is read any
// more. In between, each cache line of the weights has one writer.

#include "costep/parallel/sharding/sharded.h"

#include <ATen/ops/from_blob.h>
#include <c10/util/hash.h>

#include <algorithm>

#include "costep/parallel/agreement.h"
#include "costep/parallel/sharding/settings.h"

namespace costep::detail {
namespace {

constexpr const char* kDifferentSteps =
    "the ranks' optimizers are at different steps; call load_state_dict() on "
    "every rank";

}  // namespace

void Division::add(const OptimizerCore& core, const ParamGroup& group,
                   std::size_t index, const Trainable& trainable) {
  const std::size_t g = &group - core.groups.data();
  const bool whole = trainable.sparse_dim > 0 ||
                     group.rule.erased().sparse == Sparse::kRowsOnly;
  if (whole) {
    wholes.push_back({g, index, trainable.param});
  } else {
    shards.push_back({.trainable = trainable, .group = g, .index = index});
  }
  lines.push_back(c10::str(describe(trainable), ", under ", group.rule.name(),
                           " in group ", g));
}

Sharded::Sharded(Group channel, const OptimizerCore& core, Division division)
    : channel_(std::move(channel)),
      shards_(std::move(division.shards)),
      wholes_(std::move(division.wholes)),
      params_(place_shards(channel_, shards_)),
      in_place_(channel_.shares_memory() &&
                std::ranges::all_of(shards_, [](const Shard& shard) {
                  return shard.home.is_cpu();
                })) {
  core.kernels.settle();
  for (Shard& shard : shards_) {
    order_.push_back(&shard);
  }
  keep_parts(core);
}

void Sharded::consolidate(OptimizerCore& core, std::optional<int> to) {
  if (to && (*to < 0 || *to >= channel_.size())) {
    refuse("consolidate_state_dict: there is no rank ", *to, " among ",
           channel_.size());
  }
  settle(core);
  require_agreement(channel_, "consolidate_state_dict needs one destination",
                    {to ? c10::str("rank ", *to) : "every rank"});
  if (!all_equal(channel_, std::hash<double>{}(history()))) {
    refuse(kDifferentSteps);
  }
  const bool receives = !to || *to == channel_.rank();
  for (const Shard& shard : shards_) {
    ParamState state = shard.gather_state(
        core.groups[shard.group].rule.erased(), channel_, to);
    if (receives) {
      state.renewed = true;
      core.states[shard.index] = std::move(state);
    }
  }
  consolidated_ |= receives;
}

void Sharded::keep_parts(const OptimizerCore& core) {
  std::vector<ParamState> parts;
  parts.reserve(shards_.size());
  for (const Shard& shard : shards_) {
    parts.push_back(shard.part_of(core.states[shard.index],
                                  core.groups[shard.group].rule.erased(),
                                  channel_.rank()));
  }
  for (std::size_t i = 0; i < parts.size(); ++i) {
    shards_[i].state = std::move(parts[i]);
  }
}

void Sharded::adopt_state(OptimizerCore& core) {
  keep_parts(core);
  consolidated_ = true;
}

std::optional<StateShard> Sharded::shard_of(std::size_t index) const {
  const auto shard =
      std::ranges::lower_bound(shards_, index, {}, &Shard::index);
  if (shard == shards_.end() || shard->index != index) {
    return std::nullopt;
  }
  const int rank = channel_.rank();
  return StateShard{shard->bounds[rank], shard->bounds[rank + 1],
                    shard->trainable.strides, shard->state};
}

void Sharded::adopt_shards(OptimizerCore& core,
                           std::vector<ParamState> states) {
  for (Shard& shard : shards_) {
    shard.state = std::exchange(states[shard.index], {});
  }
  core.states = std::move(states);
  for (ParamState& state : core.states) {
    state.renewed = true;
  }
  consolidated_ = false;
}

void Sharded::release_whole_state(OptimizerCore& core) {
  if (std::exchange(consolidated_, false)) {
    for (const Shard& shard : shards_) {
      core.states[shard.index] = {.renewed = true};
    }
  }
}

void Sharded::gather_strays() const {
  for (const Shard& shard : shards_) {
    shard.bring_home();
  }
}

void Sharded::bump_versions(std::span<Shard* const> shards) {
  for (const Shard* shard : shards) {
    shard->trainable.param.unsafeGetTensorImpl()->bump_version();
  }
}

/// The sum of the step counts and of the number of state tensors.
double Sharded::history() const {
  double sum = 0;
  for (const Shard& shard : shards_) {
    sum += static_cast<double>(
        std::ranges::count_if(shard.state.slots, &at::Tensor::defined));
    sum += shard.state.step.defined()
               ? *shard.state.step.const_data_ptr<float>()
               : 0;
  }
  return sum;
}

void Sharded::meet(std::span<const ParamGroup> groups,
                   const StepOptions& options, std::uint64_t gradients) const {
  if (all_equal(channel_, c10::get_hash(fingerprint(groups, options), history(),
                                        gradients))) {
    return;
  }
  require_same_settings(channel_, groups, options);
  if (!all_equal(channel_, gradients)) {
    refuse(
        "the ranks have gradients for different parameters; a sharded "
        "optimizer needs averaged ones, as DistributedDataParallel leaves");
  }
  refuse(kDifferentSteps);
}

StepResult Sharded::update(OptimizerCore& core, const Update& update) {
  try {
    Step whole(core.kernels);
    for (const auto& [group, index, param] : wholes_) {
      if (update.wholes && param.grad().defined()) {
        whole.add(update.groups[group], index, param, param.grad(),
                  core.states[index]);
      }
    }
    Step step(core.kernels, update.shards.size());
    std::vector<Shard*> updated;
    for (Shard* shard : update.shards) {
      if (const Source source = source_of(*shard); source.grad.defined()) {
        const Peers peers{
            source.copies,
            in_place_ ? params_.copies() : kernels::Copies(kernels::kOneCopy)};
        step.add(update.groups[shard->group], shard->index, shard->own,
                 source.grad, shard->state, &peers);
        updated.push_back(shard);
      }
    }
    StepOptions options = update.options;
    options.grad_scale *= update.factor;
    StepResult result = step.run(options, [&](SquaredNorms& norms) {
      std::array sums{norms.clipped, norms.other};
      channel_.all_reduce(at::from_blob(sums.data(), {2}, at::kDouble));
      const SquaredNorms rest = whole.measure(
          update.options.grad_scale / options.loss_scale.value_or(1),
          options.loss_scale.has_value());
      norms = {sums[0] + rest.clipped, sums[1] + rest.other};
    });
    if (writes_in_place()) {
      channel_.barrier();
    }
    if (result.skipped) {
      return result;
    }
    if (!writes_in_place()) {
      gather_weights(channel_, updated);
    }
    release_whole_state(core);
    options = update.options;
    options.grad_norm = result.grad_norm ? result.grad_norm : options.grad_norm;
    if (const auto norm = whole.run(options).grad_norm) {
      result.grad_norm = norm;
    }
    return result;
  } catch (...) {
    // The peers are updating their shards, and would wait for this one.
    channel_.abort(message_of(std::current_exception()));
    throw;
  }
}

void unshard(OptimizerCore& core) {
  if (core.placement && core.placement->shards_state()) {
    core.placement->consolidate(core, std::nullopt);
    core.placement.reset();
  }
}

}  // namespace costep::detail
