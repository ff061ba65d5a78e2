#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace costep::elastic {

/// One rank's part of a batch.
struct Share {
  at::Tensor indices;  ///< of its samples in the dataset, as int64

  /// The factor for its mean loss. The average of the ranks' gradients is then
  /// that of the whole batch's mean loss. A rank that has no share gets one
  /// sample, and a weight of 0.
  double weight;
};

/// Cuts a dataset into batches that depend only on the step's index, and so not
/// on the ranks. Each pass takes every sample once, and may end with a short
/// batch.
class Batches {
 public:
  /// With `shuffle`, each pass has an order of its own that follows from
  /// `seed`.
  Batches(std::int64_t samples, std::int64_t batch_size, bool shuffle = true,
          std::uint64_t seed = 0);

  /// The steps of one pass.
  std::int64_t steps_per_pass() const { return (samples_ - 1) / batch_ + 1; }

  /// What rank `rank` of `size` trains on in step `index`.
  Share share(std::int64_t index, int rank, int size);

 private:
  std::int64_t samples_;
  std::int64_t batch_;
  bool shuffle_;
  std::uint64_t seed_;
  std::int64_t pass_ = -1;
  at::Tensor order_;  // of that pass
};

}  // namespace costep::elastic
