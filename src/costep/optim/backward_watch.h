#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

namespace costep::detail {

/// What a BackwardWatch reports to. Calls never overlap, and an exception from
/// any of them fails the user's backward().
class BackwardListener {
 public:
  virtual ~BackwardListener() = default;

  /// A backward pass has reached its first watched parameter. If the pass
  /// before has not ended, it failed.
  virtual void begin_pass() = 0;

  /// A gradient has been accumulated into `.grad` of parameter `index`. Under
  /// reentrant checkpointing that can happen `again` within one pass.
  virtual void gradient_ready(std::size_t index, bool again) = 0;

  /// The outermost backward() is about to return.
  virtual void end_pass() = 0;
};

/// Follows backward passes through a set of parameters, for as long as both it
/// and its listener live.
class BackwardWatch {
 public:
  /// The parameters must be leaves that require gradients. Refuses one that is
  /// watched already.
  BackwardWatch(std::vector<at::Tensor> params,
                std::weak_ptr<BackwardListener> listener);

  /// Makes the next gradient begin a new pass, unless a pass is running on this
  /// thread. Call it wherever no pass can be under way, such as in a step.
  void settle();

 private:
  class State;

  std::shared_ptr<State> state_;
};

/// Whether the calling thread is running a backward pass.
bool in_backward();

}  // namespace costep::detail
