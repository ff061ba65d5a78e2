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

#include "costep/parallel/sharding/publisher.h"
#include "costep/parallel/sharding/settings.h"

namespace costep::detail {

/// This rank's run of a shard's gradient, or an undefined tensor for none.
using GradientSource = c10::function_ref<at::Tensor(const Shard&, int rank)>;

/// The source for gradients that `.grad` holds whole, and averaged.
at::Tensor averaged_gradient(const Shard& shard, int rank);

/// Whether a parameter is divided. Sparse updates run whole on every rank.
bool can_divide(const ParamGroup& group, const Trainable& trainable);

/// What the ranks must agree on about one parameter of an optimizer.
std::string describe(const ParamGroup& group, std::size_t number,
                     const Trainable& trainable);

inline constexpr const char* kStatesDiffer =
    "the ranks' optimizers have different states or are at different steps; "
    "load or edit the state alike on every rank";

class ShardedUpdate {
 public:
  explicit ShardedUpdate(const Group& channel)
      : channel_(channel), partition_(channel.size()), publisher_(channel) {}

  const Group& channel() const { return channel_; }
  std::span<Shard> shards() { return shards_; }
  std::span<const Shard> shards() const { return shards_; }

  /// Divides parameter number `index` evenly. Add them in ascending order.
  void add(const Trainable& trainable, std::size_t group, std::size_t index);

  /// Gives each tensor one owner, and returns those.
  std::vector<int> add_whole(std::span<const Trainable> trainables);

  /// The shard of parameter `index`, or null.
  const Shard* find(std::size_t index) const;

  /// Cuts the state down to this rank's runs: all of it if it is `whole`, and
  /// otherwise what the user has assigned.
  void cut_state(OptimizerCore& core, bool whole) const;

  /// A hash of the step counts, and of which state exists.
  std::uint64_t history_of(const OptimizerCore& core) const;

  /// A hash of what must be equal for all ranks to update alike: the settings,
  /// the step counts, and which `.grad` are set.
  std::uint64_t fingerprint(const OptimizerCore& core,
                            const Settings& settings) const;

  /// Says why the fingerprints differ. All ranks call this.
  [[noreturn]] void refuse_difference(const Settings& settings) const;

  /// Makes the shards' `weights` alike on all ranks.
  void publish(std::span<Shard* const> shards) { publisher_.publish(shards); }

  /// How the ranks find the norm of all gradients.
  enum class Norm : std::uint8_t {
    kOfRuns,   ///< each measures its runs, and they add up
    kOfWhole,  ///< each measures all of `.grad`, to the bits of a plain step
  };

  /// One step of an optimizer: it updates the shards of `updates` from `source`
  /// and all other parameters from `.grad`, calls `updated`, and publishes. A
  /// failure fails the channels, since the peers would wait for this rank.
  static StepResult step(OptimizerCore& core, const Settings& settings,
                         std::span<ShardedUpdate* const> updates,
                         GradientSource source, Norm norm,
                         c10::function_ref<void()> updated = {});

 private:
  std::uint64_t gradients_set() const;

  Group channel_;
  Partition partition_;
  Publisher publisher_;
  std::vector<Shard> shards_;
};

}  // namespace costep::detail
