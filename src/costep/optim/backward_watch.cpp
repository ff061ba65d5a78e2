// Autograd adds a leaf's gradient to `.grad` in a node that is called its
// *accumulator*. A watch hooks the accumulators of its parameters. The first
// hook to run begins a *pass*, and queues a callback for the end of the graph
// task. Each hook then reports one *arrival*, and that callback reports the
// end.

#include "costep/optim/backward_watch.h"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <atomic>
#include <functional>
#include <mutex>
#include <unordered_set>
#include <utility>

#include "costep/base/torch_private.h"
#include "costep/error.h"
#include "costep/optim/node_hooks.h"

namespace costep::detail {
namespace {

namespace autograd = torch::autograd;

/// LibTorch's versions differ in the kind of smart pointer.
using NodePtr = decltype(autograd::get_current_node());

/// Counts the watches that this process has made.
std::atomic<std::uint64_t> watches_made = 0;

std::atomic<Countdown (*)(std::function<void()>)> make_countdown = nullptr;

/// PyTorch's reducer may be attached at any time, and shows only by its hook.
void refuse_torch_reducer(const NodePtr& accumulator) {
  for (const auto& hook : accumulator->post_hooks()) {
    if (dynamic_cast<const autograd::utils::LambdaPostHook*>(hook.get()) !=
        nullptr) {
      refuse(
          "a parameter is wrapped by PyTorch's DistributedDataParallel, so its "
          "gradient is not averaged yet when costep would take it in backward; "
          "update it in step()");
    }
  }
}

/// Under autograd.grad() or backward(inputs=...), not every node runs.
bool will_run(const NodePtr& node) {
  const auto* chosen = autograd::get_current_graph_task_exec_info();
  if (chosen == nullptr || chosen->empty()) {
    return true;
  }
  const auto found = chosen->find(node.get());
  return found != chosen->end() && found->second.needed_;
}

}  // namespace

void set_countdown_maker(Countdown (*make)(std::function<void()> at_zero)) {
  make_countdown = make;
}

/// A pass is one call of backward(), with the inner graph tasks that reentrant
/// checkpointing starts. Its token is owned by the callbacks that will end it.
/// The engine drops those when a pass fails, so an expired token tells that the
/// next gradient belongs to a new pass.
class WatchState : public std::enable_shared_from_this<WatchState> {
 public:
  WatchState(std::vector<at::Tensor> params,
             std::weak_ptr<BackwardListener> listener)
      : params_(std::move(params)),
        accumulators_(params_.size()),
        arrived_(params_.size()),
        listener_(std::move(listener)) {}

  void attach_all() {
    for (const at::Tensor& param : params_) {
      if (listener_of(param)) {
        refuse(
            "a parameter of shape ", param.sizes(),
            " already belongs to an optimizer in backward or to a "
            "DistributedDataParallel, which takes its gradient; remove that "
            "first, or give the optimizer to the wrapper's fuse_optimizer(). "
            "Ranks that are threads must each build their own model");
      }
    }
    for (std::size_t i = 0; i < params_.size(); ++i) {
      attach(i);
      // A change of dtype or device gives the parameter a new accumulator, but
      // the hooks of the tensor stay and run before it.
      PreHook::add(torch_private::hooks(params_[i]), weak_from_this(),
                   [this, i](bool) { attach(i); });
    }
  }

  void reattach() {
    for (std::size_t i = 0; i < params_.size(); ++i) {
      attach(i);
    }
  }

  std::shared_ptr<BackwardListener> listener() const {
    return listener_.lock();
  }

  /// Takes no lock, since callers hold locks that the listener takes too.
  void settle() { settled_ = true; }

 private:
  struct Token {};

  void close_pass() {
    pass_.reset();
    between_tasks_.reset();
  }

  void attach(std::size_t index) {
    NodePtr accumulator = torch_private::grad_accumulator(params_[index]);
    if (accumulator && accumulator != accumulators_[index]) {
      accumulator->add_post_hook(std::make_unique<PostHook>(
          weak_from_this(), [this, index] { arrive(index); },
          [this, index](CompiledNodeArgs& args) { expect(index, args); }));
      PreHook::add(accumulator->pre_hooks(), weak_from_this(),
                   [this](bool has_gradient) {
                     const auto listener = listener_.lock();
                     if (listener && has_gradient) {
                       const std::scoped_lock lock(mutex_);
                       listener->before_gradient();
                     }
                   });
      accumulators_[index] = std::move(accumulator);
    }
  }

  void arrive(std::size_t index) {
    const auto listener = listener_.lock();
    if (!listener) {
      return;
    }
    const std::scoped_lock lock(mutex_);
    if (settled_.exchange(false)) {
      close_pass();
    }
    try {
      refuse_torch_reducer(accumulators_[index]);
      std::shared_ptr<Token> token = pass_.lock();
      if (!token) {
        pass_ = token = std::make_shared<Token>();
        task_ = -1;
        arrived_.assign(arrived_.size(), false);
        listener->begin_pass();
      }
      await_task(token);
      const bool again = arrived_[index];
      arrived_[index] = true;
      listener->gradient_ready(index, again);
    } catch (...) {
      close_pass();
      listener->translate_error();
      throw;
    }
  }

  /// Compiled autograd is about to run a pass that reaches this parameter. The
  /// listener hears of the gradients together, once the last is in `.grad`.
  void expect(std::size_t index, CompiledNodeArgs& args) {
    const auto listener = listener_.lock();
    if (!listener || !will_run(accumulators_[index])) {
      return;
    }
    const std::scoped_lock lock(mutex_);
    const int task = autograd::get_current_graph_task_id();
    if (std::exchange(compiled_task_, task) != task) {
      expected_.clear();
      countdown_ = make_countdown.load()([weak = weak_from_this()] {
        if (const auto state = weak.lock()) {
          state->end_compiled_pass();
        }
      });
    }
    listener->before_gradient();
    expected_.push_back(index);
    args.add_post_hook(countdown_());
  }

  void end_compiled_pass() {
    const std::scoped_lock lock(mutex_);
    for (const std::size_t index : std::exchange(expected_, {})) {
      if (params_[index].grad().defined()) {
        arrive(index);
      }
    }
    if (const auto token = pass_.lock()) {
      task_ended(token);
    }
  }

  /// Has task_ended() called when the current graph task ends.
  void await_task(const std::shared_ptr<Token>& token) {
    const int task = autograd::get_current_graph_task_id();
    if (std::exchange(task_, task) != task) {
      autograd::Engine::get_default_engine().queue_callback(
          [state = weak_from_this(), token] {
            if (const auto alive = state.lock()) {
              alive->task_ended(token);
            }
          });
    }
  }

  void task_ended(const std::shared_ptr<Token>& token) {
    const auto listener = listener_.lock();
    const std::scoped_lock lock(mutex_);
    if (!listener || token != pass_.lock()) {
      return;
    }
    if (await_outer_task(token)) {
      return;
    }
    close_pass();
    try {
      listener->end_pass();
    } catch (...) {
      listener->translate_error();
      throw;
    }
  }

  /// An inner task ends while a node of the outer task is running. The engine
  /// offers no way to that task, but it will run the nodes that follow.
  bool await_outer_task(const std::shared_ptr<Token>& token) {
    const NodePtr outer = autograd::get_current_node();
    if (!outer) {
      return false;
    }
    const auto next =
        std::ranges::find_if(outer->next_edges(), &autograd::Edge::is_valid);
    if (next == outer->next_edges().end()) {
      return false;
    }
    between_tasks_ = token;
    PreHook::add(next->function->pre_hooks(), token,
                 [weak = weak_from_this()](bool) {
                   if (const auto state = weak.lock()) {
                     state->resume();
                   }
                 });
    return true;
  }

  void resume() {
    const std::scoped_lock lock(mutex_);
    if (const auto token = pass_.lock()) {
      await_task(token);
      between_tasks_.reset();
    }
  }

  std::recursive_mutex mutex_;
  std::vector<at::Tensor> params_;
  std::vector<NodePtr> accumulators_;  // which only a graph would keep alive
  std::vector<bool> arrived_;
  std::weak_ptr<BackwardListener> listener_;
  std::weak_ptr<Token> pass_;
  std::shared_ptr<Token> between_tasks_;
  std::atomic<bool> settled_ = false;
  int task_ = -1;  // the last graph task that was given a callback

  // Of the last pass under compiled autograd.
  int compiled_task_ = -1;
  std::vector<std::size_t> expected_;
  Countdown countdown_;
};

namespace {

/// The living watch that owns a `Hook` among the hooks of a parameter.
template <class Hook>
std::shared_ptr<WatchState> watch_among(const auto& hooks) {
  for (const auto& hook : hooks) {
    const auto* ours = dynamic_cast<const Hook*>(hook.get());
    if (const auto owner = ours != nullptr ? ours->owner() : nullptr) {
      return std::static_pointer_cast<WatchState>(owner);
    }
  }
  return nullptr;
}

}  // namespace

BackwardWatch::BackwardWatch(std::vector<at::Tensor> params,
                             std::weak_ptr<BackwardListener> listener)
    : state_(std::make_shared<WatchState>(std::move(params),
                                          std::move(listener))) {
  state_->attach_all();
  ++watches_made;
}

void BackwardWatch::reattach() { state_->reattach(); }

void BackwardWatch::settle() {
  if (!in_backward()) {
    state_->settle();
  }
}

std::shared_ptr<BackwardListener> listener_of(const at::Tensor& param) {
  if (torch_private::get_autograd_meta(param) == nullptr) {
    return nullptr;
  }
  // A change of dtype drops the one kind of hook, and register_hook the other.
  const NodePtr accumulator = torch_private::try_get_grad_accumulator(param);
  auto state =
      accumulator ? watch_among<PostHook>(accumulator->post_hooks()) : nullptr;
  if (!state) {
    state = watch_among<PreHook>(torch_private::hooks(param));
  }
  return state ? state->listener() : nullptr;
}

void StepNotifier::before_step(
    std::size_t count, c10::function_ref<std::vector<at::Tensor>()> list) {
  if (const std::pair now(watches_made.load(), count);
      now.first > 0 && std::exchange(known_, now) != now) {
    listeners_.clear();
    std::unordered_set<const void*> seen;
    for (const at::Tensor& param : list()) {
      if (const auto each = listener_of(param);
          each && seen.insert(each.get()).second) {
        listeners_.emplace_back(each);
      }
    }
  }
  for (const auto& weak : listeners_) {
    if (const auto listener = weak.lock()) {
      listener->before_step();
    }
  }
}

void StepNotifier::after_step() const {
  for (const auto& weak : listeners_) {
    if (const auto listener = weak.lock()) {
      listener->after_step(this);
    }
  }
}

std::string replicas_differ(const std::string& weight, int rank, int other) {
  return c10::str(
      "the replicas differ: '", weight, "' on rank ", other,
      " is not as on rank ", rank,
      ". Usual causes are weights that were loaded or changed on one rank, "
      "different rates, gradients that backward() did not average, an "
      "optimizer that fell behind in join(), a perturbation that is undone "
      "only up to rounding, and an Embedding's max_norm. If they differ on "
      "purpose, wrap the model with check_replicas=False");
}

std::uint64_t graph_mark() { return at::sequence_number::peek(); }

bool pass_is_older_than(std::uint64_t mark) {
  const auto* nodes = autograd::get_current_graph_task_nodes_in_graph();
  return nodes != nullptr &&
         std::ranges::any_of(*nodes, [&](const autograd::Node* node) {
           return node->sequence_nr() < mark;
         });
}

bool has_foreign_hook(const at::Tensor& param) {
  const NodePtr accumulator = torch_private::try_get_grad_accumulator(param);
  return accumulator &&
         (accumulator->tensor_post_acc_grad_hooks() ||
          std::ranges::any_of(accumulator->post_hooks(), [](const auto& hook) {
            return dynamic_cast<const PostHook*>(hook.get()) == nullptr;
          }));
}

bool in_backward() { return autograd::get_current_graph_task_id() != -1; }

}  // namespace costep::detail
