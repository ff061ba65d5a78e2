#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/SafePyObject.h>
#include <c10/util/FunctionRef.h>

#include <functional>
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

  /// Called around each step of an optimizer that has a watched parameter.
  virtual void before_step() {}
  virtual void after_step(const void* /*optimizer*/) {}

  /// Whether a pass has left gradients that no step has used.
  virtual bool has_unused_gradients() const { return false; }

  /// The ranks that must have the same `param` get the same number; else 0.
  virtual std::int64_t replica_set(const at::Tensor& /*param*/) const {
    return 0;
  }

  /// Stores a parameter's gradient somewhere other than `.grad`, and returns
  /// the one that was there.
  using Swap = c10::function_ref<at::Tensor(const at::Tensor& param,
                                            at::Tensor gradient)>;

  /// Whether it can serve a pass that keeps its gradients apart from `.grad`,
  /// as a distributed one does. Such a pass calls only end_pass_apart().
  virtual bool serves_passes_apart() const { return false; }
  virtual void end_pass_apart(Swap /*swap*/) {}
};

/// Compiled autograd calls only Python's hooks, and no callback at its end. But
/// before each pass it visits the hooks that it will call, so they can be
/// counted. A Countdown adds one to its count, and returns a hook that takes
/// one off. The last of those calls `at_zero`.
using Countdown = std::function<c10::SafePyObject()>;
void set_countdown_maker(Countdown (*make)(std::function<void()> at_zero));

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

  /// Finds parameters again that have lost both kinds of hook, to a first
  /// register_hook() and then a change of dtype or device.
  void reattach();

 private:
  std::shared_ptr<WatchState> state_;
};

/// The listener that follows `param`, if any.
std::shared_ptr<BackwardListener> listener_of(const at::Tensor& param);

/// Tells the listeners of one optimizer's parameters about its steps.
class StepNotifier {
 public:
  /// `list` gives the `count` parameters. It is called only if that or the set
  /// of watches has changed.
  void before_step(std::size_t count,
                   c10::function_ref<std::vector<at::Tensor>()> list);
  void after_step() const;

 private:
  std::pair<std::uint64_t, std::size_t> known_;
  std::vector<std::weak_ptr<BackwardListener>> listeners_;
};

/// The error for a `weight` of a wrapper that differs between two ranks.
std::string replicas_differ(const std::string& weight, int rank, int other);

/// A mark in the order in which this thread records operations, and whether the
/// running pass goes through any that is older.
std::uint64_t graph_mark();
bool pass_is_older_than(std::uint64_t mark);

/// Whether anything but a BackwardWatch waits for the `.grad` of `param`.
bool has_foreign_hook(const at::Tensor& param);

/// Whether the calling thread is running a backward pass.
bool in_backward();

}  // namespace costep::detail
