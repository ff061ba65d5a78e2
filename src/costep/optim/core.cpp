#include "costep/optim/core.h"

#include <algorithm>
#include <array>
#include <unordered_map>

#include "costep/error.h"
#include "costep/optim/gradients.h"

namespace costep::detail {
namespace {

[[gnu::always_inline]] inline void prefetch_header(const at::Tensor& tensor) {
  const auto* start =
      reinterpret_cast<const char*>(tensor.unsafeGetTensorImpl());
  for (std::size_t byte = 0; byte < sizeof(c10::TensorImpl); byte += 64) {
    __builtin_prefetch(start + byte);
  }
}

[[gnu::always_inline]] inline void prefetch_storage(const at::Tensor& tensor) {
  const auto* start = reinterpret_cast<const char*>(
      tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl());
  // It need not start on a cache line, and an undefined tensor has none.
  __builtin_prefetch(kernels::displace(start, 16));
  __builtin_prefetch(kernels::displace(start, 63));
}

/// A step on the gradients that `grad_of(index, param)` points to.
///
/// The checks follow pointers through five tensors a parameter, which the last
/// update has pushed out of the cache. So they go in blocks, each level of
/// whose pointers is asked for at once.
Step plan_with(OptimizerCore& core, std::span<const ParamGroup> groups,
               const auto& grad_of) {
  constexpr std::size_t kBlock = 16;
  Step step(core.kernels, core.states.size());
  std::size_t first = 0;
  for (const ParamGroup& group : groups) {
    for (std::size_t done = 0; done < group.params.size(); done += kBlock) {
      const std::size_t count = std::min(kBlock, group.params.size() - done);
      const at::Tensor* params = &group.params[done];
      ParamState* states = &core.states[first];
      std::array<const at::Tensor*, kBlock> grads{};
      for (std::size_t i = 0; i < count; ++i) {
        prefetch_header(params[i]);
        prefetch_header(states[i].step);
        prefetch_header(states[i].slots[0]);
        prefetch_header(states[i].slots[1]);
      }
      for (std::size_t i = 0; i < count; ++i) {
        grads[i] = grad_of(first + i, params[i]);
        prefetch_header(*grads[i]);
        prefetch_storage(params[i]);
        prefetch_storage(states[i].step);
        prefetch_storage(states[i].slots[0]);
        prefetch_storage(states[i].slots[1]);
      }
      for (std::size_t i = 0; i < count; ++i) {
        prefetch_storage(*grads[i]);
      }
      for (std::size_t i = 0; i < count; ++i) {
        if (grads[i]->defined()) {
          step.add(group, first + i, params[i], *grads[i], states[i]);
        }
      }
      first += count;
    }
  }
  return step;
}

}  // namespace

const char* Placement::description() const {
  switch (kind()) {
    case Kind::kInBackward:
      return "applied in backward";
    case Kind::kFused:
      return "fused with DistributedDataParallel";
    case Kind::kZero:
      return "a ZeroRedundancyOptimizer";
    default:
      return "fused with shard_gradients or in_backward";
  }
}

void Placement::regroup(OptimizerCore& /*core*/,
                        std::span<const ParamGroup> /*groups*/) {
  refuse("this optimizer is ", description(),
         ", so its parameters cannot change; add parameter groups before that");
}

const ParamGroup& group_of(std::span<const ParamGroup> groups,
                           std::size_t index) {
  auto group = groups.begin();
  while (index >= group->params.size()) {
    index -= (group++)->params.size();
  }
  return *group;
}

std::vector<at::Tensor> params_of(std::span<const ParamGroup> groups) {
  std::vector<at::Tensor> params;
  for (const ParamGroup& group : groups) {
    params.insert(params.end(), group.params.begin(), group.params.end());
  }
  return params;
}

StepResult OptimizerCore::step(const StepOptions& options) {
  const std::scoped_lock lock(mutex);
  if (placement) {
    refuse_differentiable(groups);
  }
  notifier.before_step(states.size(), [&] { return params_of(groups); });
  StepResult result =
      placement ? placement->step(*this, options) : plan().run(options);
  notifier.after_step();
  used_gradient.reset();
  for (std::size_t index = 0; const ParamGroup& group : groups) {
    for (const at::Tensor& param : group.params) {
      if (const at::Tensor& grad = param.grad();
          grad.has_storage() && !grad.is_inference()) {
        used_gradient = {index, grad.storage().getWeakStorageImpl(),
                         grad._version()};
        return result;
      }
      ++index;
    }
  }
  return result;
}

bool OptimizerCore::has_new_gradients() const {
  const std::vector<at::Tensor> params = params_of(groups);
  if (!used_gradient || used_gradient->index >= params.size()) {
    return is(Placement::Kind::kInBackward);
  }
  const at::Tensor& grad = params[used_gradient->index].grad();
  if (!grad.has_storage() || grad.is_inference() ||
      listener_of(params[used_gradient->index])) {
    return is(Placement::Kind::kInBackward);
  }
  // A gradient's version counts the writes to it. A new tensor with fewer than
  // the last step's had is still being accumulated. The old tensor may have one
  // more, from zero_grad() or from a pass that is meant for another optimizer.
  return grad.storage().unsafeGetStorageImpl() !=
                 used_gradient->storage._unsafe_get_target()
             ? grad._version() < used_gradient->version
             : grad._version() > used_gradient->version + 1;
}

Step OptimizerCore::plan(std::span<const ParamGroup> with) {
  return plan_with(*this, with, [](std::size_t, const at::Tensor& param) {
    return &param.unsafeGetTensorImpl()->grad();
  });
}

void OptimizerCore::check_count(std::size_t gradients) const {
  if (gradients != states.size()) {
    refuse("the optimizer has ", states.size(), " parameters, but was given ",
           gradients, " gradients");
  }
}

Step OptimizerCore::plan(std::span<const at::Tensor> grads) {
  check_count(grads.size());
  used_gradient.reset();
  if (placement) {
    placement->require_local_update(*this);
  }
  return plan_with(*this, groups,
                   [&](std::size_t index, const at::Tensor& param) {
                     check_given_dtype(index, param, grads[index]);
                     return &grads[index];
                   });
}

void OptimizerCore::set_groups(std::vector<ParamGroup> next) {
  check_groups(next);
  if (placement) {
    placement->regroup(*this, next);
  }
  groups = std::move(next);
  states.resize(params_of(groups).size());
}

void OptimizerCore::require_whole_state() {
  using View = Placement::View;
  kernels.settle();
  if (view() == View::kOnDemand) {
    placement->settle(*this);
  } else if (view() == View::kOwnPart || view() == View::kHidden) {
    refuse(
        "this rank holds only a shard of the optimizer's state; call "
        "consolidate_state_dict() on every rank before you look at it, or save "
        "a costep checkpoint");
  }
}

void OptimizerCore::place(std::shared_ptr<Placement> next) {
  if (placement) {
    refuse("this optimizer is already ", placement->description());
  }
  refuse_differentiable(groups);
  placement = std::move(next);
}

void check_shapes(std::span<const ParamGroup> groups) {
  for_each_param(groups, [](const ParamGroup& group, std::size_t index,
                            const at::Tensor& param) {
    if (param.defined() && group.rule.erased().is_whole) {
      check_shape(group.rule.erased(), param.sizes(), index);
    }
  });
}

void refuse_differentiable(std::span<const ParamGroup> groups) {
  if (std::ranges::any_of(groups, &ParamGroup::differentiable)) {
    refuse(
        "an optimizer with differentiable=True cannot be fused, sharded or "
        "applied in backward");
  }
}

void check_groups(std::span<const ParamGroup> groups) {
  std::unordered_map<const void*, std::size_t> seen;
  for (const ParamGroup& group : groups) {
    check_options(group);
    for (const at::Tensor& param : group.params) {
      const std::size_t index = seen.size();
      check_param(param, index, group.differentiable);
      const auto [first, added] =
          seen.emplace(param.unsafeGetTensorImpl(), index);
      if (!added) {
        refuse("parameter ", index, " is a duplicate of parameter ",
               first->second, "; give each tensor once");
      }
    }
  }
}

}  // namespace costep::detail
