#include "costep/parallel/sharding/fuse.h"

#include <unordered_map>

#include "costep/parallel/agreement.h"
#include "costep/parallel/sharding/fused_step.h"

namespace costep::detail {
namespace {

using Positions = std::unordered_map<const void*, std::size_t>;

Positions positions_of(std::span<const Trainable> trainables) {
  Positions positions;
  for (const Trainable& trainable : trainables) {
    positions.emplace(trainable.param.unsafeGetTensorImpl(), positions.size());
  }
  return positions;
}

}  // namespace

Division divide(const Fusion& fusion, std::span<const Trainable> trainables) {
  const OptimizerCore& core = *fusion.core;
  if (fusion.timing != Timing::kInStep) {
    refuse_clipping(core.groups);
  }
  const Positions positions = positions_of(trainables);
  Division division;
  core.for_each_param(
      [&](const ParamGroup& group, std::size_t index, const at::Tensor& param) {
        if (const auto found = positions.find(param.unsafeGetTensorImpl());
            found != positions.end()) {
          division.add(core, group, index, trainables[found->second]);
        } else if (param.requires_grad()) {
          refuse("the optimizer's parameter ", index,
                 " is not one that the wrapped model trains, so it cannot be "
                 "fused; give it an optimizer of its own");
        }
      });
  if (division.lines.empty()) {
    refuse(
        "fuse_optimizer: the optimizer has none of the model's trainable "
        "parameters");
  }
  check_disjoint(division.shards);
  division.lines.push_back(
      fusion.timing == Timing::kInStep
          ? "updates in step()"
          : c10::str("an update in backward every ", fusion.period, " passes"));
  return division;
}

void fuse(const std::shared_ptr<Reducer>& reducer, const Fusion& fusion) {
  OptimizerCore& core = *fusion.core;
  const std::scoped_lock lock(core.mutex);
  reducer->check_in_use();
  reducer->settle();
  // Only a ZeroRedundancyOptimizer's placement gives way.
  if (core.placement && (!core.placement->shards_state() ||
                         core.placement->reduces_gradients())) {
    refuse("fuse_optimizer: this optimizer is already ",
           core.placement->description());
  }
  if (reducer->has_hook()) {
    refuse(
        "fuse_optimizer: a fused optimizer does its own reduction, so it "
        "cannot be combined with a communication hook other than "
        "bf16_compress_hook "
        "or fp16_compress_hook");
  }
  const std::vector<Trainable>& trainables = reducer->model().trainables;
  Division division = divide(fusion, trainables);
  const Positions positions = positions_of(trainables);
  std::vector<std::size_t> indices;
  for (const Shard& shard : division.shards) {
    indices.push_back(
        positions.at(shard.trainable.param.unsafeGetTensorImpl()));
    if (reducer->is_assigned(indices.back())) {
      refuse("fuse_optimizer: '", shard.trainable.name,
             "' already belongs to a fused optimizer; call unfuse_optimizer() "
             "with that first, or wrap the module anew");
    }
  }
  require_agreement(reducer->channel(),
                    "fuse_optimizer: the ranks' optimizers differ",
                    division.lines);
  unshard(core);
  const auto fused =
      std::make_shared<FusedStep>(reducer, fusion, std::move(division));
  fused->set_owner(reducer->assign(indices, fused));
  core.place(fused);
}

void unfuse(const Reducer& reducer, OptimizerCore& core) {
  const std::scoped_lock lock(core.mutex);
  const auto* fused = dynamic_cast<const FusedStep*>(core.placement.get());
  if (fused == nullptr || &fused->reducer() != &reducer) {
    refuse("unfuse_optimizer: this optimizer is not fused with this model");
  }
  if (!fused->is_between_steps()) {
    refuse(
        "unfuse_optimizer: the last gradients are not averaged; call the "
        "optimizer's step() or zero_grad() first");
  }
  unshard(core);
}

}  // namespace costep::detail
