#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <memory>
#include <vector>

namespace costep::detail {

class Reducer;

/// What a BackwardWatch reports to. Calls never overlap, and an exception from
/// any of them fails the user's backward().
class BackwardListener {
 public:
  virtual ~BackwardListener() = default;

  /// This listener, if it averages gradients for a wrapper.
  virtual Reducer* reducer() { return nullptr; }

  /// A gradient is about to be accumulated, perhaps the first of a pass.
  virtual void before_gradient() {}

  /// A backward pass has reached its first watched parameter. If the pass
  /// before has not ended, it failed.
  virtual void begin_pass() = 0;

  /// A gradient has been accumulated into `.grad` of parameter `index`. Under
  /// reentrant checkpointing that can happen `again` within one pass.
  virtual void gradient_ready(std::size_t index, bool again) = 0;

  /// The outermost backward() is about to return.
  virtual void end_pass() = 0;

  /// Called while the exception that fails backward() is being handled. It may
  /// throw another in its place.
  virtual void translate_error() const = 0;

  /// Stores a parameter's gradient somewhere other than `.grad`, and returns
  /// the one that was there.
  using Swap = c10::function_ref<at::Tensor(const at::Tensor& param,
                                            at::Tensor gradient)>;

  /// Whether it can serve a pass that keeps its gradients apart from `.grad`,
  /// as a distributed one does. Such a pass calls only end_pass_apart().
  virtual bool serves_passes_apart() const { return false; }
  virtual void end_pass_apart(Swap /*swap*/) {}
};

class WatchState;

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
  std::shared_ptr<WatchState> state_;
};

/// The listener that follows `param`, if any.
std::shared_ptr<BackwardListener> listener_of(const at::Tensor& param);

/// Whether anything but a BackwardWatch waits for the `.grad` of `param`.
bool has_foreign_hook(const at::Tensor& param);

/// Whether the calling thread is running a backward pass.
bool in_backward();

}  // namespace costep::detail
