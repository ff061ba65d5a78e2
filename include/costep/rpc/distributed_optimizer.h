#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "costep/detail/rpc/checkpoint.h"
#include "costep/optim/optimizer.h"
#include "costep/rpc/autograd.h"

namespace costep {

namespace rpc::detail {
class Owners;
}

/// References to parameters that share a rule; see ParamGroup. Clipping is by
/// the norm over all owners.
struct RemoteParamGroup {
  std::vector<rpc::RRef<at::Tensor>> params;
  AnyRule rule;
  std::optional<double> max_grad_norm;
  bool master_weights = false;
  std::optional<at::ScalarType> state_dtype;
  bool stochastic_rounding = false;
};

/// The options of a DistributedOptimizer that belong to no rule.
struct DistributedOptimizerOptions {
  /// These two apply to each group that does not set its own.
  std::optional<double> max_grad_norm;
  bool master_weights = false;

  /// Updates without locks or copies, so that concurrent trainers may overwrite
  /// each other's updates and read weights that are being written.
  bool hogwild = false;

  /// These two also apply to each group that does not set its own.
  std::optional<at::ScalarType> state_dtype;
  bool stochastic_rounding = false;
};

/// Updates parameters on the workers that own them, from the gradients of an
/// autograd context. It has an optimizer, with its own state, on each owner.
///
/// Several trainers may each have one for the same parameters. Their updates
/// of a parameter exclude each other and the calls that run in a context, and a
/// backward pass sees the weights that its forward pass saw. The trainers still
/// interleave, so a gradient may be stale when it is applied.
///
/// Threads may call the const methods at once.
class DistributedOptimizer {
 public:
  /// Returns once every owner has made its optimizer. A rule of your own must
  /// be in each owner's Functions.
  DistributedOptimizer(std::vector<rpc::RRef<at::Tensor>> params, AnyRule rule,
                       const DistributedOptimizerOptions& options = {});
  explicit DistributedOptimizer(
      const std::vector<RemoteParamGroup>& groups,
      const DistributedOptimizerOptions& options = {});

  /// Updates each parameter that has a gradient in the context, on all owners
  /// at once. If some fail it names each, and the others have still stepped. If
  /// no owner has a gradient it warns, and the result says `skipped`.
  StepResult step(uint64_t context_id) const;
  StepResult step(const autograd::Context& context) const {
    return step(context.id());
  }

  /// Drops the parameters' gradients from the context. A new context has none.
  void zero_grad(uint64_t context_id) const;

  /// Adds parameters. The state of the others passes through this worker.
  void add_param_group(const RemoteParamGroup& group);

  /// The number of parameter groups.
  std::size_t num_groups() const { return groups_.size(); }

  /// As in Optimizer. New options reach the owners with the next step.
  void set_options(std::size_t group, const OptionMap& changes);
  double lr(std::size_t group = 0) const;
  void set_lr(double lr);

  /// A copy of the options and state, as a local Optimizer would have them.
  OptimizerState state_dict() const;

  /// Loads a whole state on every owner, or else on none.
  void load_state_dict(const OptimizerState& saved);

  /// For checkpoint::Entry. It holds the state, and not the parameters.
  friend checkpoint::detail::PartPtr checkpoint_part(
      DistributedOptimizer& optimizer);

 private:
  class Part;
  using References = std::vector<std::vector<rpc::RRef<at::Tensor>>>;

  void install(References params, std::vector<ParamGroup> groups,
               std::vector<NamedTensors> states);
  std::size_t checked(std::size_t group) const;

  DistributedOptimizerOptions options_;
  References params_;
  std::vector<ParamGroup> groups_;  // Only their options.
  std::shared_ptr<const rpc::detail::Owners> owners_;
};

}  // namespace costep
