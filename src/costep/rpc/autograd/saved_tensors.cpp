#include "costep/rpc/autograd/saved_tensors.h"

#include <torch/csrc/autograd/engine.h>

#include "costep/rpc/autograd/context.h"
#include "costep/rpc/autograd/receive.h"
#include "costep/rpc/core/core.h"
#include "costep/rpc/core/scope.h"

namespace costep::rpc::detail {
namespace {

using torch::autograd::Engine;
using torch::autograd::SavedVariableHooks;

// When a weight of this thread's backward pass was last updated.
thread_local uint64_t latest_update = 0;

/// Keeps a saved tensor, and pins it if it is a view of a weight. Autograd
/// leaves the version check to hooks, so this makes it for every tensor.
class Keeper final : public SavedVariableHooks {
 public:
  explicit Keeper(Weights& weights) : weights_(weights) {}
  Keeper(const Keeper&) = delete;
  Keeper& operator=(const Keeper&) = delete;

  ~Keeper() override {
    if (weight_) {
      weight_->remove(pin_);
    }
  }

  void call_pack_hook(const at::Tensor& tensor) override {
    // The alias shares the version counter, but has no graph to make a cycle.
    pin_ = {tensor.tensor_data(), tensor._version()};
    weight_ = weights_.find(tensor);
    if (weight_) {
      weight_->add(pin_);
    }
  }

  at::Tensor call_unpack_hook() override {
    const auto [tensor, version] = weight_ ? weight_->read(pin_) : pin_;
    if (tensor._version() != version && !(weight_ && weight_->hogwild)) {
      refuse(
          "a tensor needed for gradient computation has been modified by an ",
          "inplace operation: ", tensor.scalar_type(), " of shape ",
          tensor.sizes(), " is at version ", tensor._version(),
          ", but was saved at version ", version);
    }
    return tensor;
  }

 private:
  Weights& weights_;  // Only for packing, which follows construction at once.
  std::shared_ptr<Weight> weight_;
  Pin pin_;
};

/// Stands before the user's own hooks, such as those of checkpointing. They may
/// go back to the live weights, so those must be as they were.
class Chaperone final : public SavedVariableHooks {
 public:
  Chaperone(std::unique_ptr<SavedVariableHooks> hooks, uint64_t now)
      : hooks_(std::move(hooks)), packed_(now) {}

  void call_pack_hook(const at::Tensor& tensor) override {
    hooks_->call_pack_hook(tensor);
  }

  at::Tensor call_unpack_hook() override {
    if (latest_update > packed_) {
      refuse("a step has changed the weights since this forward pass, which ",
             "used checkpointing or other saved-tensor hooks and so cannot be ",
             "recomputed; drop those, or accept the new weights with hogwild");
    }
    return hooks_->call_unpack_hook();
  }

 private:
  std::unique_ptr<SavedVariableHooks> hooks_;
  uint64_t packed_;
};

/// A template over `execute`, whose arguments differ between PyTorch's
/// versions.
template <class Execute>
class FrontEngine;

template <class Result, class... Arguments>
class FrontEngine<Result (Engine::*)(Arguments...)> final : public Engine {
 public:
  std::unique_ptr<SavedVariableHooks> get_default_saved_variable_hooks()
      override {
    auto hooks = behind_.get_default_saved_variable_hooks();
    const auto& context = Scope::context_of_thread();
    if (!context || !context->core().weights().in_use()) {
      return hooks;
    }
    Weights& weights = context->core().weights();
    if (hooks) {
      return std::make_unique<Chaperone>(std::move(hooks), weights.now());
    }
    return std::make_unique<Keeper>(weights);
  }

  Result execute(Arguments... arguments) override {
    return behind_.execute(arguments...);
  }

  c10::intrusive_ptr<at::ivalue::Future> execute_with_graph_task(
      const std::shared_ptr<torch::autograd::GraphTask>& task, NodePointer root,
      torch::autograd::InputBuffer&& inputs) override {
    return behind_.execute_with_graph_task(task, std::move(root),
                                           std::move(inputs));
  }

  std::unique_ptr<torch::autograd::AnomalyMetadata> make_anomaly_metadata()
      override {
    return behind_.make_anomaly_metadata();
  }

  void thread_on_exception(
      const std::shared_ptr<torch::autograd::GraphTask>& task,
      const NodePointer& node, std::exception& error) override {
    behind_.thread_on_exception(task, node, error);
  }

#if __has_include(<torch/csrc/autograd/node_creation_hook.h>)
  std::vector<std::unique_ptr<torch::autograd::NodeCreationHook>>
  get_node_creation_hooks() override {
    return behind_.get_node_creation_hooks();
  }
#endif

 private:
  Engine& behind_ = Engine::get_default_engine();
};

}  // namespace

void watch_saved_tensors() {
  static std::once_flag installed;
  std::call_once(installed, [] {
    // Never destroyed: other threads may save tensors while the process exits.
    static std::atomic<Engine*> engine;
    engine = new FrontEngine<decltype(&Engine::execute)>;
    torch::autograd::set_default_engine_stub(
        []() -> Engine& { return *engine; });
  });
}

RunningBackward::RunningBackward(
    const std::vector<std::shared_ptr<Weight>>& weights)
    : outer_(std::exchange(latest_update, 0)) {
  for (const auto& weight : weights) {
    latest_update = std::max(latest_update, weight->updated());
  }
}

RunningBackward::~RunningBackward() { latest_update = outer_; }

}  // namespace costep::rpc::detail
