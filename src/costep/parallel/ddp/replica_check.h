#pragma once

#include "costep/parallel/ddp/bucket.h"
#include "costep/parallel/ddp/stamp.h"

namespace costep::detail {

/// Checks that the replicas' weights are alike, a slice of them in each pass.
///
/// A rank reads the slice at some *moment*, and its digest leaves in the stamp
/// of the next pass. If the digests differ, that is a *strike*, and the same
/// slice is read again. Ranks may perturb their weights for a pass, and a step
/// may undo that or begin it. So the moment is at an optimizer's step, and the
/// check refuses after two strikes: one before a step and one after another.
/// Where steps cannot be seen, as with LibTorch's optimizers or compiled ones,
/// the moment is in forward, and it takes three strikes in a row.
///
/// To read a GPU's weights or stamp would wait for it. So there the check is
/// *occasional*: it skips 100 passes, reads all weights, and sends the digest
/// in a call of its own. After a strike it reads again without skipping.
class ReplicaCheck {
 public:
  void follow(std::vector<Trainable> weights) {
    weights_ = std::move(weights);
    forget();
  }

  enum class Moment : std::uint8_t { kForward, kBeforeStep, kAfterStep };

  /// Reads the slice, if this is the moment for it.
  void observe(Moment now);

  /// For the next pass's stamp.
  std::optional<std::uint32_t> digest() const;

  /// Moves on after a pass, or refuses on every rank.
  void conclude(const Group& channel, Agreement agreement);

  /// Chooses the kind of check. All ranks call this in the same pass.
  void set_occasional(bool is_occasional);

  /// The same as conclude() for an occasional check. If any rank is not
  /// `willing`, all skip another 100 passes.
  void conclude_occasionally(const Group& channel, bool willing);

  /// Drops what has been read.
  void forget() {
    read_.reset();
    moment_ = Moment::kForward;
  }

 private:
  std::vector<Trainable> weights_;
  std::int64_t slice_ = 0;
  std::optional<std::vector<std::uint64_t>> read_;  // by weight; mostly zeros
  Moment moment_ = Moment::kForward;
  int passes_without_step_ = 0;
  int strikes_ = 0;
  bool is_occasional_ = false;
  int passes_to_skip_ = 0;
};

/// The first weight that differs between the ranks, and on which ranks, as a
/// message for the user. All ranks call this.
std::optional<std::string> compare_weights(const Group& channel,
                                           std::span<const Trainable> weights);

}  // namespace costep::detail
