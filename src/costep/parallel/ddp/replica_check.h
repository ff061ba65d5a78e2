#pragma once

#include "costep/parallel/ddp/bucket.h"
#include "costep/parallel/ddp/stamp.h"

namespace costep::detail {

/// Checks that the replicas' weights are alike, a slice of them in each pass.
///
/// Ranks may perturb their weights for a pass, so a slice is read just before
/// an optimizer's step, when all of that is undone, and its digest leaves with
/// the next pass. Where steps cannot be seen, as with LibTorch's optimizers, it
/// is read in forward, and must then differ three times in a row.
class ReplicaCheck {
 public:
  /// Weights on a GPU are left out, since to read them would wait for it.
  void follow(std::vector<Trainable> weights) {
    weights_ = std::move(weights);
    forget();
  }

  /// Reads the slice, unless that has been done for the next pass.
  void observe(bool before_step);

  /// For the next pass's stamp.
  std::optional<std::uint32_t> digest() const;

  /// Moves on after a pass, or refuses on every rank.
  void conclude(const Group& channel, Agreement agreement);

  /// Drops what has been read.
  void forget() { read_.reset(); }

 private:
  std::vector<Trainable> weights_;
  std::int64_t slice_ = 0;
  std::optional<std::vector<std::uint64_t>> read_;  // by weight; mostly zeros
  bool sees_steps_ = false;
  int strikes_ = 0;
};

/// The first weight that differs between the ranks, and on which ranks, as a
/// message for the user. All ranks call this.
std::optional<std::string> compare_weights(const Group& channel,
                                           std::span<const Trainable> weights);

}  // namespace costep::detail
