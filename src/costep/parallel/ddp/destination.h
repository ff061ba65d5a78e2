#pragma once

#include <optional>

#include "costep/parallel/ddp/layout.h"
#include "costep/parallel/join/joiner.h"

namespace costep::detail {

/// One backward pass.
struct Pass {
  std::optional<Quorum> quorum;  ///< if it is synchronised
  bool is_flush = false;  ///< it only reduces what earlier ones have left
};

/// What becomes of the buckets of some parameters. All but reduce() run on the
/// thread that runs backward.
class Destination {
 public:
  virtual ~Destination() = default;

  /// These buckets replace the earlier ones.
  virtual void adopt(const Buckets& /*buckets*/) {}

  virtual void before_gradient() {}  ///< see BackwardListener

  /// Unless the pass is synchronised, only end_pass() follows.
  virtual void begin_pass(const Pass& /*pass*/) {}

  /// A bucket is full. Returns whether it leaves now, in which case reduce()
  /// follows and no gradient may enter it again in this pass.
  virtual bool take(Bucket& /*bucket*/) { return true; }

  /// Called for each bucket once all have been taken, for a destination that
  /// sends them itself to wait for this one. Only if the result is `wanted` may
  /// it go to `.grad`.
  virtual void receive(Bucket& /*bucket*/, bool /*wanted*/) {}

  /// Runs in the same order on all ranks, perhaps on the channel's thread.
  virtual void reduce(const Bucket& bucket, const Group& channel) = 0;

  /// Where reduce() has left the bucket's flags.
  virtual const at::Tensor& flags_of(const Bucket& bucket) const {
    return bucket.flags;
  }

  /// Whether a pass that has failed can be completed, and then forgotten.
  virtual bool can_drop_pass() const { return true; }

  /// Called for each bucket once all have been reduced.
  virtual void finish(Bucket& /*bucket*/) {}

  /// Called once all buckets of all destinations are finished.
  virtual void end_pass() {}

  /// Whether passes update weights without a call of step().
  virtual bool is_unattended() const { return false; }
};

}  // namespace costep::detail
