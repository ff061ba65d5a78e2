#pragma once

#include "costep/parallel/sharding/shard.h"

namespace costep::detail {

/// An optimizer's parameters, sorted by how they are updated.
struct Division {
  /// One whose gradient is sparse, so that every rank updates all of it.
  struct Whole {
    std::size_t group;
    std::size_t index;
    at::Tensor param;
  };

  std::vector<Shard> shards;  ///< in the optimizer's order
  std::vector<Whole> wholes;

  /// What the ranks must agree on.
  std::vector<std::string> lines;

  void add(const OptimizerCore& core, const ParamGroup& group,
           std::size_t index, const Trainable& trainable);
};

/// A placement in which each rank updates a shard of every parameter, keeps
/// only that shard's state, and publishes the new weights. Its subclasses say
/// where the gradients come from.
class Sharded : public Placement {
 public:
  bool shards_state() const final { return true; }
  bool is_consolidated() const final { return consolidated_; }
  void consolidate(OptimizerCore& core, std::optional<int> to) final;
  void adopt_state(OptimizerCore& core) override;
  std::optional<StateShard> shard_of(std::size_t index) const final;
  void adopt_shards(OptimizerCore& core,
                    std::vector<ParamState> states) override;

 protected:
  /// The gradient of a rank's shard: the sum of its copies, or undefined if no
  /// rank has one.
  struct Source {
    at::Tensor grad;
    kernels::Copies copies = kernels::kOneCopy;
  };

  /// One update, of some of the shards.
  struct Update {
    std::span<const ParamGroup> groups;
    StepOptions options;
    std::span<Shard* const> shards;
    double factor = 1;    ///< turns a source into the average
    bool wholes = false;  ///< whether to update those too, from `.grad`
  };

  Sharded(Group channel, const OptimizerCore& core, Division division);

  /// Called once every rank has arrived.
  virtual Source source_of(const Shard& shard) const = 0;

  const Group& channel() const { return channel_; }
  std::span<Shard* const> shards() const { return order_; }
  const std::vector<Division::Whole>& wholes() const { return wholes_; }

  /// Whether an update writes every rank's weights where they lie.
  bool writes_in_place() const { return in_place_; }

  /// A barrier that refuses, on every rank, if they would update differently.
  /// `gradients` is a hash of which parameters have one, if ranks must agree.
  void meet(std::span<const ParamGroup> groups, const StepOptions& options,
            std::uint64_t gradients = 0) const;

  /// Updates and publishes. If that is in place, meet() must come just before.
  StepResult update(OptimizerCore& core, const Update& update);

  /// Tells autograd that the weights are being written, here or by a peer.
  static void bump_versions(std::span<Shard* const> shards);

  /// Brings home the parameters that have left the arena.
  void gather_strays() const;

 private:
  double history() const;
  void keep_parts(const OptimizerCore& core);
  void release_whole_state(OptimizerCore& core);

  Group channel_;
  std::vector<Shard> shards_;
  std::vector<Division::Whole> wholes_;
  std::vector<Shard*> order_;  // all of `shards_`
  SharedBlock params_;
  bool in_place_;
  bool consolidated_ = true;
};

/// Ends a sharded placement, if `core` has one, and leaves the whole state on
/// every rank. All ranks call this.
void unshard(OptimizerCore& core);

}  // namespace costep::detail
