// State that is divided among all ranks.

#include "costep/optim/overlap.h"
#include "costep/parallel/agreement.h"
#include "costep/parallel/sharding/placements.h"

namespace costep::detail {

void DividedPlacement::consolidate(OptimizerCore& core, std::optional<int> to) {
  const Group& channel = update_.channel();
  if (to && (*to < 0 || *to >= channel.size())) {
    refuse("consolidate_state_dict: there is no rank ", *to, " among ",
           channel.size());
  }
  settle(core);
  require_agreement(channel, "consolidate_state_dict needs one destination",
                    {to ? c10::str("rank ", *to) : "every rank"});
  if (!all_equal(channel, update_.history_of(core))) {
    refuse(kStatesDiffer);
  }
  const StateMode mode;
  const bool receives = !to || *to == channel.rank();
  for (const Shard& shard : update_.shards()) {
    ParamState state = shard.cut(core.states[shard.index], channel.rank());
    for (at::Tensor* tensor : state.per_element()) {
      if (tensor->defined()) {
        const at::Tensor run = *tensor;
        std::vector<at::Tensor> runs;
        if (receives) {
          runs = shard.runs_of(*tensor = shard.empty(run.options()));
        }
        to ? channel.gather(runs, run, *to) : channel.all_gather(runs, run);
      }
    }
    if (receives) {
      core.states[shard.index] = std::move(state);
    }
  }
  whole_ |= receives;
}

std::optional<StateShard> DividedPlacement::shard_of(const OptimizerCore& core,
                                                     std::size_t index) const {
  const Shard* shard = update_.find(index);
  if (shard == nullptr) {
    return std::nullopt;
  }
  const int rank = update_.channel().rank();
  return StateShard{shard->bounds[rank], shard->bounds[rank + 1],
                    shard->trainable.strides,
                    shard->cut(core.states[index], rank)};
}

void DividedPlacement::require_local_update(OptimizerCore& /*core*/) {
  refuse("this optimizer is ", description(),
         ", so it updates a shard, with gradients only from backward; local "
         "SGD and apply_gradients() need each rank to update its whole model");
}

void DividedPlacement::cut_state(OptimizerCore& core) {
  update_.cut_state(core, std::exchange(whole_, false));
}

void DividedPlacement::agree(std::uint64_t fingerprint,
                             const Settings& settings) const {
  bool same = false;
  blame_uneven_inputs(
      [&] { same = all_equal(update_.channel(), fingerprint); });
  if (!same) {
    update_.refuse_difference(settings);
  }
}

StepResult DividedPlacement::run(OptimizerCore& core, const Settings& settings,
                                 GradientSource source) {
  agree(update_.fingerprint(core, settings), settings);
  if (settings.overflowed()) {
    return {.skipped = true};
  }
  cut_state(core);
  return ShardedUpdate::step(core, settings, std::array{&update_}, source,
                             ShardedUpdate::Norm::kOfRuns);
}

void refuse_overlaps(std::span<const ParamGroup> groups) {
  if (const auto pair = find_overlap(params_of(groups))) {
    refuse("parameters ", pair->first, " and ", pair->second,
           " share memory, so they cannot be sharded; tie weights by using one "
           "tensor for both");
  }
}

}  // namespace costep::detail
