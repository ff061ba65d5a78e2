#pragma once

#include <memory>
#include <optional>
#include <span>

#include "costep/optim/param_state.h"
#include "costep/optim/step_options.h"

namespace costep {
class Group;
}

namespace costep::detail {

struct OptimizerCore;

/// The part of a parameter whose state one rank keeps.
struct StateShard {
  Run run;
  ParamState state;  ///< shares the live tensors, which have one dimension
};

/// Decides where and when an optimizer's update runs, if not simply in step().
/// The optimizer calls these with its mutex held.
class Placement {
 public:
  enum class Kind : std::uint8_t {
    kInBackward,  ///< in backward, on this rank alone
    kFused,       ///< in step(), shared out among the ranks of a host
    kScattered,   ///< on gradients that a wrapper has reduce-scattered
    kUnattended,  ///< the same in backward, with no call of step()
    kZero,        ///< in step(), shared out among all ranks
  };

  /// What `core.states` holds at present.
  enum class View : std::uint8_t {
    kWhole,
    kLent,      ///< a copy of the whole, which the next step takes back
    kOnDemand,  ///< this rank's shards; settle() lends the whole
    kOwnPart,   ///< this rank's shards, which the user may see and edit
    kHidden,    ///< this rank's shards, which the user may not
  };

  virtual ~Placement() = default;

  virtual Kind kind() const = 0;
  virtual View view() const { return View::kWhole; }

  /// Completes "this optimizer is ...".
  const char* description() const;

  virtual StepResult step(OptimizerCore& core, const StepOptions& options) = 0;

  /// Prepares to end. Returns the placement that follows, if any.
  virtual std::shared_ptr<Placement> leave(OptimizerCore& /*core*/) {
    return nullptr;
  }

  /// Called before the gradients are dropped or zeroed.
  virtual void forget_gradients(OptimizerCore& /*core*/) {}

  /// Called before `groups` replace the optimizer's. By default it refuses.
  virtual void regroup(OptimizerCore& core, std::span<const ParamGroup> groups);

  /// Makes this rank update all of every parameter from now on, or refuses.
  virtual void require_local_update(OptimizerCore& /*core*/) {}

  /// Refuses, or finishes, whatever leaves the optimizer between two states.
  /// Call it before reading or replacing weights and state from outside.
  virtual void settle(OptimizerCore& /*core*/) {}

  /// Makes `core.states` whole on rank `to`, or on all. All ranks call this.
  virtual void consolidate(OptimizerCore& /*core*/, std::optional<int> /*to*/) {
  }

  /// Whether the ranks of `group` can save their shards without settle(), which
  /// would make each a copy of the whole.
  virtual bool is_divided_among(const Group& /*group*/) const { return false; }

  /// This rank's shard of parameter `index`, or nothing if its state is whole
  /// in `core.states`.
  virtual std::optional<StateShard> shard_of(const OptimizerCore& /*core*/,
                                             std::size_t /*index*/) const {
    return std::nullopt;
  }

  /// Called after `core.states` has been replaced: with a `whole` state, or
  /// else with shards wherever shard_of() has one.
  virtual void adopt_state(OptimizerCore& /*core*/, bool /*whole*/) {}
};

}  // namespace costep::detail
