#include "costep/parallel/sharding/zero_step.h"

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>

#include "costep/parallel/broadcast.h"
#include "costep/parallel/ddp/reducer.h"
#include "costep/parallel/sharding/settings.h"

namespace costep::detail {
namespace {

constexpr const char* kLeftOut =
    "a rank has run out of inputs, and cannot take part in the step of this "
    "ZeroRedundancyOptimizer; give it one of costep's rules, and name it in "
    "JoinOptions::optimizers";

/// Enough of a gradient for another rank to make room for it.
struct Outline {
  std::int64_t defined = 0;
  std::int64_t sparse_dim = 0;
  std::int64_t rows = 0;
};

at::Tensor gradient_from(const Outline& outline, const at::Tensor& param) {
  if (outline.sparse_dim == 0) {
    return outline.defined != 0 ? at::empty_like(param.detach()) : at::Tensor();
  }
  std::vector<std::int64_t> sizes =
      param.sizes().slice(outline.sparse_dim - 1).vec();
  sizes.front() = outline.rows;
  return at::_sparse_coo_tensor_unsafe(
      at::empty({outline.sparse_dim, outline.rows},
                param.options().dtype(at::kLong)),
      at::empty(sizes, param.options()), param.sizes(),
      param.options().layout(at::kSparse));
}

/// Gives the other ranks the root's gradients, which it may have clipped or
/// accumulated since they were averaged.
void broadcast_gradients(const Group& channel, const Quorum& quorum,
                         at::TensorList params) {
  std::vector<Outline> outlines(params.size());
  for (std::size_t i = 0; i < params.size(); ++i) {
    if (const at::Tensor& grad = params[i].grad(); grad.defined()) {
      outlines[i] = grad.is_sparse()
                        ? Outline{1, grad.sparse_dim(), grad._nnz()}
                        : Outline{1};
    }
  }
  channel.broadcast(
      at::from_blob(outlines.data(), {std::ssize(outlines), 3}, at::kLong),
      quorum.root);
  std::vector<at::Tensor> tensors;
  for (std::size_t i = 0; i < params.size(); ++i) {
    at::Tensor& grad = params[i].mutable_grad();
    if (channel.rank() != quorum.root) {
      grad = gradient_from(outlines[i], params[i]);
    }
    if (outlines[i].sparse_dim > 0) {
      tensors.insert(tensors.end(), {grad._indices(), grad._values()});
    } else if (grad.defined()) {
      tensors.push_back(grad);
    }
  }
  broadcast_all(channel, tensors, quorum.root);
}

}  // namespace

StepResult ZeroStep::step(OptimizerCore& core, const StepOptions& options) {
  for (const ParamGroup& group : core.groups) {
    const auto wrapped = std::ranges::find_if(group.params, is_wrapped);
    if (wrapped != group.params.end()) {
      return run(core, options, announce_zero_step(*wrapped, &core));
    }
  }
  return run(core, options, {});
}

StepResult ZeroStep::run(OptimizerCore& core, StepOptions options,
                         const Quorum& quorum) {
  gather_strays();
  const std::vector<ParamGroup> borrowed =
      borrow_settings(channel(), quorum, core.groups, options);
  const std::span<const ParamGroup> groups =
      borrowed.empty() ? core.groups : borrowed;
  if (!quorum.full) {
    std::vector<at::Tensor> params;
    for (const ParamGroup& group : groups) {
      params.insert(params.end(), group.params.begin(), group.params.end());
    }
    broadcast_gradients(channel(), quorum, params);
  }
  std::vector<bool> present;
  core.for_each_param(
      [&](const ParamGroup&, std::size_t, const at::Tensor& param) {
        present.push_back(param.grad().defined());
      });
  meet(groups, options, std::hash<std::vector<bool>>{}(present));
  const StepResult result = update(core, {.groups = groups,
                                          .options = options,
                                          .shards = shards(),
                                          .wholes = true});
  std::vector<Shard*> written;
  std::ranges::copy_if(shards(), std::back_inserter(written),
                       [&](const Shard* shard) {
                         return !result.skipped && present[shard->index];
                       });
  bump_versions(written);
  return result;
}

Sharded::Source ZeroStep::source_of(const Shard& shard) const {
  const at::Tensor& grad = shard.trainable.param.grad();
  if (!grad.defined()) {
    return {};
  }
  return {shard.part(shard.flatten(grad.detach()), channel().rank())};
}

bool is_wrapped(const at::Tensor& param) {
  return dynamic_cast<Reducer*>(listener_of(param).get()) != nullptr;
}

Quorum announce_zero_step(const at::Tensor& param, const OptimizerCore* core) {
  const auto reducer = std::dynamic_pointer_cast<Reducer>(listener_of(param));
  if (!reducer || !reducer->join_state().optimizers) {
    return {};
  }
  const JoinState& join_state = reducer->join_state();
  const std::vector<OptimizerCore*>& known = *join_state.optimizers;
  const std::size_t owner = std::ranges::find(known, core) - known.begin();
  const Quorum quorum =
      join_state.form_quorum(reducer->channel(), {Event::kZeroStep, owner});
  if (!quorum.full && owner == known.size()) {
    refuse(kLeftOut);
  }
  return quorum;
}

void shadow_zero_step(const JoinState& join_state, const Quorum& quorum) {
  if (!join_state.optimizers ||
      quorum.event.owner >= join_state.optimizers->size()) {
    refuse(kLeftOut);
  }
  OptimizerCore& core = *(*join_state.optimizers)[quorum.event.owner];
  const std::scoped_lock lock(core.mutex);
  auto* zero = dynamic_cast<ZeroStep*>(core.placement.get());
  if (zero == nullptr) {
    refuse("join: the ranks have named different optimizers");
  }
  zero->run(core, {}, quorum);
}

}  // namespace costep::detail
