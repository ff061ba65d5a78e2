#pragma once

// An update in which each rank works on its own run of every parameter, keeps
// only that run's state, and passes the new weights on. It has three parts:
//
//   the Partition       decides who owns what;
//   a GradientSource    gives an owner its run of the averaged gradient;
//   the Publisher       brings the new weights to the other ranks.
//
// Parameters stay in the memory where the user put them. The state of a run is
// in the optimizer's `states`, as tensors of one dimension.

#include <map>

#include "costep/parallel/sharding/publisher.h"
#include "costep/parallel/sharding/settings.h"

namespace costep::detail {

/// This rank's run of a shard's gradient, or an undefined tensor for none.
using GradientSource = c10::function_ref<at::Tensor(const Shard&, int rank)>;

/// The source for gradients that `.grad` holds whole, and averaged.
at::Tensor averaged_gradient(const Shard& shard, int rank);

inline constexpr const char* kStatesDiffer =
    "the ranks' optimizers have different states or are at different steps; "
    "load or edit the state alike on every rank";

/// Its uses are in fused.cpp, scattered.cpp and zero.cpp.
class ShardedUpdate : public Placement,
                      public std::enable_shared_from_this<ShardedUpdate> {
 public:
  void consolidate(OptimizerCore& core, std::optional<int> to) override;
  std::optional<StateShard> shard_of(const OptimizerCore& core,
                                     std::size_t index) const override;
  void adopt_state(OptimizerCore&, bool whole) override {
    whole_ = whole;
    parked_.clear();
  }
  void require_local_update(OptimizerCore& core) override;

 protected:
  explicit ShardedUpdate(const Group& channel)
      : channel_(channel), partition_(channel.size()), publisher_(channel) {}

  /// Divides parameter number `index`, unless its updates are sparse: those run
  /// whole on every rank. Add parameters in ascending order, and then call
  /// choose_owners() for those whose rules need whole tensors.
  void add(const Trainable& trainable, const ParamGroup& group,
           std::size_t index);
  void choose_owners();

  /// A shard that was cut for other options than its group now has, or null.
  const Shard* misfit(const OptimizerCore& core) const;

  const Shard* find(std::size_t index) const;  ///< or null

  /// A hash of the step counts, and of which state exists.
  std::uint64_t history(const OptimizerCore& core) const;

  /// A hash of all that must be equal for the ranks to update alike: that, the
  /// settings, and which `.grad` are set.
  std::uint64_t fingerprint(const OptimizerCore& core,
                            const Settings& settings) const;

  /// What a rank knows that calls for a closer look.
  enum Flags : std::uint8_t {
    kWritten = 1,   ///< something other than an update has written a weight
    kDoubt = 2,     ///< the ranks' gradients may differ
    kEdited = 4,    ///< the user has changed the state that was lent
    kRegrouped = 8  ///< the shards have been cut anew
  };

  /// Whether all ranks have the same `hash`. Adds the others' to `flags`, and
  /// kWritten if anything but an update has written a weight.
  bool compare(std::uint64_t hash, int& flags) const;

  /// After kWritten: the error, if the ranks' weights differ. An update would
  /// mix them.
  std::optional<std::string> compare_written();

  /// Refuses, on every rank, unless all have the same hash and weights.
  void agree(std::uint64_t hash, const Settings& settings);

  /// Cuts the state down to this rank's runs, wherever it is whole.
  void cut_state(OptimizerCore& core);

  /// Updates the shards from `source` and all other parameters from `.grad`,
  /// calls `updated`, and publishes. If `measures_whole`, each rank takes the
  /// norm of all of `.grad`, to the bits of an ordinary step.
  StepResult update(OptimizerCore& core, const Settings& settings,
                    GradientSource source, bool measures_whole = false,
                    c10::function_ref<void()> updated = {});

  /// agree(), and unless a scaler skips the step, cut_state() and update().
  StepResult agree_and_update(OptimizerCore& core, const Settings& settings,
                              GradientSource source);

  Group channel_;
  Partition partition_;
  Publisher publisher_;
  std::vector<Shard> shards_;
  bool whole_ = true;  // whether `core.states` has whole tensors, or runs

 private:
  std::uint64_t gradients_set() const;

  /// By parameter, the runs from before consolidate(), which the user may hold.
  std::map<std::size_t, ParamState> parked_;
};

}  // namespace costep::detail
