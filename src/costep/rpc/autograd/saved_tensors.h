#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "costep/rpc/autograd/weights.h"

namespace costep::rpc::detail {

/// From now on, what autograd saves of a Weight inside a context is pinned.
///
/// PyTorch asks its default engine for saved-tensor hooks, and gives C++ no
/// other way to set them. So this puts an engine in front of that one, for the
/// process. It has no state, and outside a context it only forwards.
void watch_saved_tensors();

/// Tells the hooks that this thread runs a backward pass towards `weights`, so
/// that they can refuse to recompute with weights that have since changed.
class RunningBackward {
 public:
  explicit RunningBackward(const std::vector<std::shared_ptr<Weight>>& weights);
  RunningBackward(const RunningBackward&) = delete;
  RunningBackward& operator=(const RunningBackward&) = delete;
  ~RunningBackward();

 private:
  uint64_t outer_;
};

}  // namespace costep::rpc::detail
