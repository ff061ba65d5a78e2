#pragma once

#include <vector>

#include "costep/comm/group.h"
#include "costep/optim/optimizer.h"

namespace costep {

namespace detail {

class Joiner;

/// Gives each tensor to one rank, so that all hold about as many bytes.
class TensorOwners {
 public:
  /// Every rank calls this, and add().
  explicit TensorOwners(const Group& group);

  const std::shared_ptr<Joiner>& joiner() const { return joiner_; }

  /// Shares out more tensors, and returns the owner of each.
  std::vector<int> add(const std::vector<at::Tensor>& params);

  /// If ranks have run out of inputs in a join, gives them the gradients, and
  /// returns the rank that those came from. Refuses if they cannot follow.
  std::optional<int> begin_step() const;

  /// Drops the `.grad` of every tensor, or fills it with zeros.
  void zero_grad(bool set_to_none) const;

  /// Copies each tensor that requires a gradient from its owner to all ranks.
  void publish() const;

 private:
  struct Parts;

  std::shared_ptr<Joiner> joiner_;
  std::shared_ptr<Parts> parts_;
  std::vector<at::Tensor> params_;
};

}  // namespace detail

/// An optimizer whose state is divided among the ranks of a group. It steps on
/// gradients that are averaged already, updates this rank's share of the
/// weights, and sends that to the others. Every rank makes the same calls.
///
/// This form runs any LibTorch optimizer, on whole tensors:
///
///     ZeroRedundancyOptimizer<torch::optim::Adam> zero(params, world, 1e-3);
template <class Inner = Optimizer>
class ZeroRedundancyOptimizer {
 public:
  /// Makes an `Inner(own_params, arguments...)`.
  template <class... Arguments>
  ZeroRedundancyOptimizer(const std::vector<at::Tensor>& params,
                          const Group& group, Arguments&&... arguments)
      : params_(params),
        owners_(group),
        optim_(own_params(group.rank()),
               std::forward<Arguments>(arguments)...) {}

  ZeroRedundancyOptimizer(ZeroRedundancyOptimizer&&) noexcept = default;

  /// Updates this rank's tensors, and exchanges the new weights.
  void step() {
    owners_.begin_step();
    optim_.step();
    owners_.publish();
  }

  /// Drops each `.grad`, or fills it with zeros, whoever owns it.
  void zero_grad(bool set_to_none = true) { owners_.zero_grad(set_to_none); }

  /// Every parameter, whoever owns it.
  const std::vector<at::Tensor>& parameters() const { return params_; }

  /// This rank's optimizer, for schedulers and for saving its state.
  Inner& optim() { return optim_; }
  const Inner& optim() const { return optim_; }

 private:
  std::vector<at::Tensor> own_params(int rank) {
    std::vector<at::Tensor> own;
    for (std::size_t i = 0; const int owner : owners_.add(params_)) {
      if (const at::Tensor& param = params_[i++]; owner == rank) {
        own.push_back(param);
      }
    }
    return own;
  }

  std::vector<at::Tensor> params_;
  detail::TensorOwners owners_;
  Inner optim_;
};

/// This form runs costep's rules, and divides every tensor evenly. It is an
/// Optimizer, whose state_dict() needs consolidate_state_dict() first.
///
///     ZeroRedundancyOptimizer zero(params, world, AdamW{.lr = 1e-3});
template <>
class ZeroRedundancyOptimizer<Optimizer> : public Optimizer {
 public:
  /// As the constructors of Optimizer.
  ZeroRedundancyOptimizer(std::vector<at::Tensor> params, const Group& group,
                          AnyRule rule, const OptimizerOptions& options = {});
  ZeroRedundancyOptimizer(std::vector<ParamGroup> groups, const Group& group);
};

ZeroRedundancyOptimizer(std::vector<at::Tensor>, const Group&, AnyRule,
                        const OptimizerOptions& = {})
    -> ZeroRedundancyOptimizer<Optimizer>;
ZeroRedundancyOptimizer(std::vector<ParamGroup>, const Group&)
    -> ZeroRedundancyOptimizer<Optimizer>;

}  // namespace costep
