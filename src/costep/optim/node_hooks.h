#pragma once

// Hooks on autograd's nodes that last as long as an owner does.

#include <torch/csrc/autograd/function_hook.h>

#include <functional>
#include <memory>

namespace costep::detail {

using torch::autograd::variable_list;
using torch::dynamo::autograd::CompiledNodeArgs;

/// Runs an action before a node, and tells it whether a gradient has come.
class PreHook final : public torch::autograd::FunctionPreHook {
 public:
  using Action = std::function<void(bool has_gradient)>;

  PreHook(std::weak_ptr<void> owner, Action action)
      : owner_(std::move(owner)), action_(std::move(action)) {}

  variable_list operator()(const variable_list& grads) override {
    run(!grads.empty() && grads.front().defined());
    return grads;
  }

  /// Compiled autograd runs the action before the pass.
  void compiled_args(CompiledNodeArgs& /*args*/) const override { run(false); }

  std::shared_ptr<void> owner() const { return owner_.lock(); }

  /// Appends a hook. A running hook cannot remove itself, so this also clears
  /// away those whose owners are gone.
  static void add(std::vector<std::unique_ptr<FunctionPreHook>>& hooks,
                  std::weak_ptr<void> owner, Action action) {
    std::erase_if(hooks, [](const auto& hook) {
      const auto* ours = dynamic_cast<const PreHook*>(hook.get());
      return ours != nullptr && ours->owner_.expired();
    });
    hooks.push_back(
        std::make_unique<PreHook>(std::move(owner), std::move(action)));
  }

 private:
  void run(bool has_gradient) const {
    if (const auto alive = owner_.lock()) {
      action_(has_gradient);
    }
  }

  std::weak_ptr<void> owner_;
  Action action_;
};

/// Runs an action after an accumulator. Compiled autograd runs `compile` before
/// the pass instead.
class PostHook final : public torch::autograd::FunctionPostHook {
 public:
  PostHook(std::weak_ptr<void> owner, std::function<void()> action,
           std::function<void(CompiledNodeArgs&)> compile)
      : owner_(std::move(owner)),
        action_(std::move(action)),
        compile_(std::move(compile)) {}

  variable_list operator()(const variable_list& outputs,
                           const variable_list& inputs) override {
    // An undefined gradient reaches the accumulator, but leaves `.grad` alone.
    if (const auto alive = owner_.lock(); alive && inputs.front().defined()) {
      action_();
    }
    return outputs;
  }

  void compiled_args(CompiledNodeArgs& args) const override {
    if (const auto alive = owner_.lock()) {
      compile_(args);
    }
  }

  std::shared_ptr<void> owner() const { return owner_.lock(); }

 private:
  std::weak_ptr<void> owner_;
  std::function<void()> action_;
  std::function<void(CompiledNodeArgs&)> compile_;
};

}  // namespace costep::detail
