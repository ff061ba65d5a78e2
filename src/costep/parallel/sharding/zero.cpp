#include "costep/parallel/zero.h"

#include <algorithm>
#include <numeric>

#include "costep/optim/gradients.h"
#include "costep/parallel/agreement.h"
#include "costep/parallel/broadcast.h"
#include "costep/parallel/sharding/zero_step.h"

namespace costep {
namespace detail {
namespace {

constexpr const char* kDiffer =
    "ZeroRedundancyOptimizer: the ranks' parameters differ";

Trainable numbered(std::size_t index, const at::Tensor& param) {
  return trainable_of(c10::str("parameter ", index), param);
}

}  // namespace

void shard_state(OptimizerCore& core, const Group& channel) {
  const std::scoped_lock lock(core.mutex);
  if (core.placement) {
    refuse("this optimizer is already ", core.placement->description());
  }
  Division division;
  core.for_each_param(
      [&](const ParamGroup& group, std::size_t index, const at::Tensor& param) {
        division.add(core, group, index, numbered(index, param));
      });
  check_disjoint(division.shards);
  require_agreement(channel, kDiffer, division.lines);
  core.place(std::make_shared<ZeroStep>(channel, core, std::move(division)));
}

std::vector<int> TensorOwners::add(const std::vector<at::Tensor>& params) {
  std::vector<std::string> lines;
  lines.reserve(params.size());
  for (const at::Tensor& param : params) {
    lines.push_back(c10::str(describe(numbered(lines.size(), param)),
                             param.requires_grad() ? "" : ", frozen"));
  }
  require_agreement(channel_, kDiffer, lines);

  // A frozen tensor has no state. The largest go first, to the emptiest rank.
  const auto weight_of = [](const at::Tensor& param) {
    return param.requires_grad() ? param.nbytes() : 0;
  };
  std::vector<std::size_t> loads;
  loads.reserve(owned_.size());
  for (const std::vector<at::Tensor>& owned : owned_) {
    loads.push_back(std::transform_reduce(
        owned.begin(), owned.end(), std::size_t{0}, std::plus{}, weight_of));
  }
  std::vector<std::size_t> order(params.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{},
                           [&](std::size_t i) { return weight_of(params[i]); });
  std::vector<int> owners(params.size());
  for (const std::size_t i : order) {
    const auto emptiest = std::ranges::min_element(loads);
    *emptiest += weight_of(params[i]);
    owners[i] = static_cast<int>(emptiest - loads.begin());
    owned_[owners[i]].push_back(params[i]);
  }
  return owners;
}

void TensorOwners::begin_step() const {
  for (const std::vector<at::Tensor>& owned : owned_) {
    const auto wrapped = std::ranges::find_if(owned, is_wrapped);
    if (wrapped != owned.end()) {
      announce_zero_step(*wrapped, nullptr);
      return;
    }
  }
}

void TensorOwners::zero_grad(bool set_to_none) const {
  for (const std::vector<at::Tensor>& owned : owned_) {
    for (const at::Tensor& param : owned) {
      clear_gradient(param, set_to_none);
    }
  }
}

void TensorOwners::publish() const {
  for (int rank = 0; rank < channel_.size(); ++rank) {
    std::vector<at::Tensor> trained;
    std::ranges::copy_if(
        owned_[rank], std::back_inserter(trained), [](const at::Tensor& param) {
          return param.requires_grad() || param.grad().defined();
        });
    broadcast_all(channel_, trained, rank);
  }
}

}  // namespace detail

ZeroRedundancyOptimizer<Optimizer>::ZeroRedundancyOptimizer(
    std::vector<at::Tensor> params, const Group& group, AnyRule rule,
    const OptimizerOptions& options)
    : Optimizer(std::move(params), std::move(rule), options),
      channel_(group.duplicate()) {
  detail::shard_state(*core(), channel_);
}

ZeroRedundancyOptimizer<Optimizer>::ZeroRedundancyOptimizer(
    std::vector<ParamGroup> groups, const Group& group)
    : Optimizer(std::move(groups)), channel_(group.duplicate()) {
  detail::shard_state(*core(), channel_);
}

void ZeroRedundancyOptimizer<Optimizer>::add_param_group(ParamGroup group) {
  detail::OptimizerCore& shared = *core();
  const std::scoped_lock lock(shared.mutex);
  if (!shared.placement || shared.placement->reduces_gradients()) {
    Optimizer::add_param_group(std::move(group));  // it is, or was, fused
    return;
  }
  detail::unshard(shared);
  const std::vector<ParamGroup> before = shared.groups;
  const std::size_t count = shared.states.size();
  try {
    Optimizer::add_param_group(std::move(group));
    detail::shard_state(shared, channel_);
  } catch (const UsageError&) {
    shared.groups = before;
    shared.states.resize(count);
    detail::shard_state(shared, channel_);
    throw;
  }
}

}  // namespace costep
