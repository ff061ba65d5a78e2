#pragma once

#include <optional>

#include "costep/parallel/ddp/layout.h"
#include "costep/parallel/join/quorum.h"

namespace costep::detail {

/// What becomes of the buckets of some parameters. All but reduce() run on the
/// thread that runs backward.
class Destination {
 public:
  virtual ~Destination() = default;

  /// These buckets replace the earlier ones.
  virtual void adopt(const Buckets& /*buckets*/) {}

  /// A backward pass begins, and is synchronised if it has a `quorum`.
  /// Otherwise nothing follows.
  virtual void begin_pass(const std::optional<Quorum>& /*quorum*/) {}

  /// A bucket is full. Returns whether it leaves now, in which case reduce()
  /// follows and no gradient may enter it again in this pass.
  virtual bool take(Bucket& /*bucket*/) { return true; }

  /// Runs in the same order on all ranks, perhaps on the channel's thread.
  virtual void reduce(const Bucket& bucket, const Group& channel) = 0;

  /// Called for each bucket once all have been reduced.
  virtual void finish(Bucket& /*bucket*/) {}

  /// Called once all buckets of all destinations are finished.
  virtual void end_pass() {}

  /// This rank is out of inputs, and others call step().
  virtual void shadow_step(const Quorum& /*quorum*/) {}

  /// Whether passes update weights without a call of step().
  virtual bool is_unattended() const { return false; }
};

}  // namespace costep::detail
