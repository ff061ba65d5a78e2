#pragma once

#include <functional>
#include <vector>

#include "costep/comm/group.h"

namespace costep {

/// The gradients that a communication hook reduces in one call.
struct GradBucket {
  /// Buckets come in this order, the same on every rank.
  std::size_t index = 0;

  /// Whether no bucket follows in this backward pass.
  bool is_last = false;

  /// This rank's gradients, in one dimension; or one sparse gradient.
  at::Tensor buffer;

  std::vector<at::Tensor> parameters;

  /// Views of `buffer`, one for each of `parameters`.
  std::vector<at::Tensor> gradients;
};

/// Replaces the averaging of gradients. It leaves its result in
/// `bucket.buffer`, and may run on a background thread while backward
/// continues. `channel` has the ranks of the wrapper's group, and no other
/// user.
using CommHook =
    std::function<void(const GradBucket& bucket, const Group& channel)>;

/// These average float32 and float64 gradients in a narrower type.
void bf16_compress_hook(const GradBucket& bucket, const Group& channel);
void fp16_compress_hook(const GradBucket& bucket, const Group& channel);

}  // namespace costep
