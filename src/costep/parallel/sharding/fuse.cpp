#include "costep/parallel/sharding/fuse.h"

#include "costep/optim/overlap.h"
#include "costep/parallel/agreement.h"

namespace costep::detail {

std::vector<std::string> check_fusion(const Fusion& fusion,
                                      const Reducer& reducer) {
  const OptimizerCore& core = *fusion.core;
  refuse_differentiable(core.groups);
  std::vector<std::string> lines;
  core.for_each_param([&](const ParamGroup& group, std::size_t index,
                          const at::Tensor& param) {
    const Trainable* trainable = reducer.find(param);
    if (trainable == nullptr && param.requires_grad() && fusion.scatters()) {
      refuse("the optimizer's parameter ", index,
             " is not one that the wrapped model trains, so its gradient "
             "cannot be sharded; give it an optimizer of its own");
    }
    if (trainable != nullptr && reducer.is_assigned(*trainable)) {
      refuse("fuse_optimizer: '", trainable->name,
             "' already belongs to an optimizer that shards its gradient; call "
             "unfuse_optimizer() with that first, or wrap the module anew");
    }
    if (trainable != nullptr) {
      lines.push_back(c10::str(describe(*trainable), ", under ",
                               group.rule.name(), " in group ",
                               &group - core.groups.data()));
    }
  });
  if (lines.empty()) {
    refuse(
        "fuse_optimizer: the optimizer has none of the model's trainable "
        "parameters");
  }
  if (fusion.scatters()) {
    refuse_overlaps(params_of(core.groups));
    reducer.require_no_hook();
  }
  if (fusion.timing != Timing::kInStep) {
    refuse_clipping(core.groups);
    lines.push_back(
        c10::str("an update in backward every ", fusion.period, " passes"));
  }
  lines.push_back(c10::str("shard_gradients ", fusion.scatters()));
  return lines;
}

void enrol_steps(Joiner& joiner, const Fusion& fusion,
                 std::weak_ptr<void> owner) {
  joiner.enrol(fusion.core.get(), "step()", std::move(owner),
               [weak = std::weak_ptr(fusion.core), around = fusion.callbacks] {
                 if (const auto core = weak.lock()) {
                   around.before();
                   core->step({});
                   around.after();
                 }
               });
}

void fuse(const std::shared_ptr<Reducer>& reducer, const Fusion& fusion) {
  using Kind = Placement::Kind;
  OptimizerCore& core = *fusion.core;
  const std::scoped_lock lock(core.mutex);
  reducer->check_in_use();
  reducer->settle();
  const bool combines =
      core.is(Kind::kZero) || (core.is(Kind::kFused) && !fusion.scatters());
  if (core.placement && (reducer->joiner().has(&core) || !combines)) {
    refuse("fuse_optimizer: this optimizer is already ",
           core.placement->description());
  }
  require_agreement(reducer->channel(),
                    "fuse_optimizer: the ranks' optimizers differ",
                    check_fusion(fusion, *reducer));
  enrol_steps(reducer->joiner(), fusion, fusion.core);
  if (fusion.scatters()) {
    place_scattered(reducer, fusion);
  } else if (!core.is(Kind::kZero)) {  // whose update is shared out already
    place_fused(core, *reducer);
  }
}

void unfuse(Reducer& reducer, OptimizerCore& core) {
  const std::scoped_lock lock(core.mutex);
  if (!reducer.joiner().has(&core)) {
    refuse("unfuse_optimizer: this optimizer is not fused with this model");
  }
  if (!core.seals_gradients()) {  // or else it leaves, which can fail, first
    reducer.joiner().withdraw(&core);
  }
  core.leave_placement();
}

}  // namespace costep::detail
