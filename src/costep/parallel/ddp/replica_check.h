#pragma once

#include "costep/parallel/ddp/bucket.h"
#include "costep/parallel/ddp/stamp.h"

namespace costep::detail {

/// Checks that the replicas' weights are alike, a slice of them in each pass.
///
/// Ranks may perturb their weights for a pass, so a slice is read at an
/// optimizer's step, and its digest leaves with the next pass. It must differ
/// both before one step and after another, since a step may undo a perturbation
/// or begin one. Where steps cannot be seen, as with LibTorch's optimizers or
/// compiled ones, it is read in forward, and must differ three times in a row.
///
/// To read a GPU's weights or stamp would wait for it. So there the check is
/// *occasional*: every 100 passes it reads all weights, and the digests travel
/// in a call of their own.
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

  /// Call this on all ranks in the same pass.
  void set_occasional(bool is_occasional);

  /// The same as conclude() for an occasional check. A rank that is not
  /// `willing` puts it off.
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
