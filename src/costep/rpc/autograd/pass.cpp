#include "costep/rpc/autograd/pass.h"

#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include "costep/rpc/autograd/context.h"
#include "costep/rpc/autograd/saved_tensors.h"
#include "costep/rpc/core/core.h"
#include "costep/rpc/core/scope.h"

namespace costep::rpc::detail {
namespace {

using torch::autograd::AccumulateGrad;
using torch::autograd::AnomalyMode;
using torch::autograd::Edge;
using torch::autograd::GraphTask;
using torch::autograd::Node;
using Tensors = std::vector<at::Tensor>;

class Driver final : public Node {
 public:
  explicit Driver(const std::function<void()>* work) : work_(work) {}

 private:
  Tensors apply(Tensors&&) override {
    (*work_)();
    return {};
  }

  const std::function<void()>* work_;
};

// The engine exports its running task only through one of its members.
GraphTask& running_task() {
  const auto* member = reinterpret_cast<const std::byte*>(
      torch::autograd::get_current_graph_task_nodes_in_graph());
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Winvalid-offsetof"
  const std::size_t offset = offsetof(GraphTask, nodes_in_graph_);
#pragma GCC diagnostic pop
  return *reinterpret_cast<GraphTask*>(const_cast<std::byte*>(member - offset));
}

// Nodes and hooks ask PyTorch's engine about the running pass: checkpointing
// recomputes once for each, and register_multi_grad_hook waits for the nodes
// that it will reach. So the work runs as a node of the engine's, whose task
// takes on the identity of the whole pass.
void run_in_engine(bool retain_graph, Pass::Identity& identity,
                   const std::function<void()>& run_nodes) {
  const std::function<void()> work = [&] {
    GraphTask& task = running_task();
    task.id_ = identity.id.value_or(task.id_);
    identity.id = task.id_;
    task.nodes_in_graph_.swap(identity.nodes);
    run_nodes();
    task.nodes_in_graph_.swap(identity.nodes);
  };
  const at::Tensor token = at::empty({});
  const NodePointer driver = make_node<Driver>(&work);
  driver->add_input_metadata(token);
  torch::autograd::Engine::get_default_engine().execute(
      {Edge(driver, 0)}, {token}, retain_graph, /*create_graph=*/false,
      /*accumulate_grad=*/true);
}

// The hooks on the tensors that `node` made, and then those on the node.
Tensors run_pre_hooks(Node& node, Tensors inputs) {
  for (const auto& hook : node.tensor_pre_hooks()) {
    inputs = (*hook)(inputs);
  }
  for (const auto& [output, hook] : node.retains_grad_hooks()) {
    inputs = (*hook)(inputs);
  }
  for (const auto& hook : node.pre_hooks()) {
    inputs = (*hook)(inputs);
  }
  return inputs;
}

// For a node that ends the graph here, and so has no outputs.
void run_last_hooks(Node& node, const Tensors& inputs) {
  for (const auto& hook : node.post_hooks()) {
    (*hook)({}, inputs);
  }
}

// Whether a hook is known to read `.grad`. PyTorch's reducer adds lambdas.
bool waits_for_grad(Node& accumulator) {
  return accumulator.tensor_post_acc_grad_hooks() ||
         std::ranges::any_of(accumulator.post_hooks(), [](const auto& hook) {
           return dynamic_cast<torch::autograd::utils::LambdaPostHook*>(
                      hook.get()) != nullptr;
         });
}

// A pass runs on whichever thread a gradient reaches, and so on its stream.
void check_stream(Node& node) {
  const std::optional<c10::Stream> stream = node.stream();
  if (stream && stream->id() != 0) {
    refuse("the forward pass of ", node.name(), " ran on ", *stream,
           ", but a distributed pass needs each GPU's default stream");
  }
}

// A tensor that a node returns for several inputs belongs to none of them, as
// in PyTorch's distributed autograd, so each leaf among them gets a copy.
void copy_shared_outputs(const Node& node, Tensors& outputs) {
  std::vector<size_t> shared;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const auto is_it = [&](const at::Tensor& other) {
      return other.is_same(outputs[i]);
    };
    if (outputs[i].use_count() > 1 &&
        dynamic_cast<AccumulateGrad*>(node.next_edge(i).function.get()) !=
            nullptr &&
        std::ranges::count_if(outputs, is_it) > 1) {
      shared.push_back(i);
    }
  }
  for (const size_t i : shared) {
    outputs[i] = outputs[i].clone();
  }
}

void check_for_nan(const Node& node, const Tensors& outputs) {
  for (size_t i = 0; i < outputs.size(); ++i) {
    TORCH_CHECK(!outputs[i].defined() || !outputs[i].isnan().any().item<bool>(),
                "anomaly detection: output ", i, " of ", node.name(),
                " has NaN");
  }
}

Tensors run_node(Node& node, Tensors inputs, bool retain_graph) {
  if (!retain_graph) {
    node.will_release_variables();
  }
  const Tensors seen = node.post_hooks().empty() ? Tensors() : inputs;
  Tensors outputs = node(std::move(inputs));
  torch::autograd::validate_outputs(
      node.next_edges(), outputs, [&](const std::string& fault) {
        return "Function " + node.name() + " returned an " + fault;
      });
  for (const auto& hook : node.post_hooks()) {
    outputs = (*hook)(outputs, seen);
  }
  if (!retain_graph) {
    node.release_variables();
  }
  if (AnomalyMode::is_enabled() && AnomalyMode::should_check_nan()) {
    check_for_nan(node, outputs);
  }
  return outputs;
}

}  // namespace

at::Tensor sum_of(const at::Tensor& a, const at::Tensor& b) {
  if (!a.defined() || !b.defined()) {
    return a.defined() ? a : b;
  }
  return a.layout() == at::kStrided ? a.add(b) : b.add(a);
}

std::map<int, std::vector<uint64_t>> Pass::expect(const Edges& edges) {
  const std::lock_guard lock(mutex_);
  std::map<int, std::vector<uint64_t>> sends;
  std::vector<Node*> unvisited;
  const auto count = [&](const Edges& incoming) {
    for (const Edge& edge : incoming) {
      if (edge.is_valid()) {
        Task& task = tasks_[edge.function.get()];
        if (task.missing++ == 0) {
          task.node = edge.function;
          identity_.nodes.insert(edge.function.get());
          unvisited.push_back(edge.function.get());
        }
      }
    }
  };
  for (count(edges); !unvisited.empty();) {
    Node* node = unvisited.back();
    unvisited.pop_back();
    check_stream(*node);
    if (const auto* receive = dynamic_cast<Receive*>(node)) {
      const auto& [context, worker, send] = receive->origin();
      if (context != context_.id()) {
        refuse("the graph has a tensor that came by RPC in autograd context ",
               context, ", but this pass is in context ", context_.id(),
               "; detach what is kept from one context to the next");
      }
      sends[worker].push_back(send);
    } else if (const auto* leaf = dynamic_cast<AccumulateGrad*>(node)) {
      follow_listener(*node, leaf->variable);
      if (auto weight = context_.core().weights().find(leaf->variable)) {
        weights_.push_back(std::move(weight));
      }
    } else if (node->name() == "CheckpointFunctionBackward") {
      refuse("reentrant checkpointing would put gradients in .grad and not in ",
             "the context; pass use_reentrant=False");
    }
    count(node->next_edges());
  }
  return sends;
}

void Pass::follow_listener(Node& accumulator, const at::Tensor& leaf) {
  const auto listener = costep::detail::listener_of(leaf);
  if (listener ? costep::detail::has_foreign_hook(leaf) ||
                     !listener->serves_passes_apart()
               : waits_for_grad(accumulator)) {
    refuse("a leaf has a hook that waits for its .grad, as PyTorch's data ",
           "parallel, a fused optimizer and one in backward install, but a ",
           "distributed pass fills only the context. Use costep's ",
           "DistributedDataParallel, with a DistributedOptimizer");
  }
  if (listener && std::ranges::count(listeners_, listener) == 0) {
    listeners_.push_back(listener);
  }
}

void Pass::tell_listeners() {
  for (const auto& listener : std::exchange(listeners_, {})) {
    listener->end_pass_apart([&](const at::Tensor& leaf, at::Tensor gradient) {
      return context_.swap_gradient(leaf, std::move(gradient));
    });
  }
}

void Pass::feed(const Edge& edge, at::Tensor gradient) {
  if (!edge.is_valid()) {
    return;
  }
  Node* node = edge.function.get();
  Task& task = tasks_.at(node);
  task.inputs.resize(node->num_inputs());
  // Two workers' device maps need not be each other's inverse.
  if (const c10::Device device = node->input_metadata(edge.input_nr).device();
      gradient.defined() && gradient.device() != device) {
    gradient = gradient.to(device);
  }
  at::Tensor& input = task.inputs[edge.input_nr];
  input = input.defined() ? sum_of(input, gradient) : std::move(gradient);
  if (--task.missing == 0) {
    // Other workers are waiting for a Receive, so it goes first.
    const bool urgent = dynamic_cast<Receive*>(node) != nullptr;
    const uint64_t order = std::min(node->sequence_nr(), UINT64_MAX - 1);
    ready_.emplace(urgent ? UINT64_MAX : order, node);
  }
}

void Pass::evaluate(Task task, bool retain_graph) {
  Node& node = *task.node;
  Tensors inputs = run_pre_hooks(node, std::move(task.inputs));
  if (const auto* receive = dynamic_cast<Receive*>(&node)) {
    run_last_hooks(node, inputs);
    Parcel& parcel = outbox_[receive->origin().worker];
    parcel.sends.push_back(receive->origin().send);
    parcel.gradients.push_back(std::move(inputs[0]));
  } else if (const auto* leaf = dynamic_cast<AccumulateGrad*>(&node)) {
    // A wrapper's hook expects `.grad`; tell_listeners() takes its place.
    const bool hooked = !node.post_hooks().empty() &&
                        !costep::detail::listener_of(leaf->variable);
    const Tensors seen = hooked ? inputs : Tensors();
    if (inputs[0].defined() && leaf->variable.requires_grad()) {
      context_.accumulate(leaf->variable, std::move(inputs[0]));
    }
    if (hooked) {
      run_last_hooks(node, seen);
    }
  } else {
    Tensors outputs = run_node(node, std::move(inputs), retain_graph);
    copy_shared_outputs(node, outputs);
    for (size_t i = 0; i < outputs.size(); ++i) {
      feed(node.next_edge(i), std::move(outputs[i]));
    }
  }
}

bool Pass::run(const Edges& edges, Tensors gradients, bool retain_graph,
               const Deliver& deliver) {
  Core& core = context_.core();
  const std::lock_guard lock(mutex_);
  if (failed_) {
    return false;  // The error is already on its way to the caller.
  }
  const WeightsLock::Reading reading(core.weights().lock(), context_.id());
  const RunningBackward running(weights_);
  const EnterScope scope(
      {.depth = Scope::current().depth, .grad_enabled = false});
  std::exception_ptr error;
  run_in_engine(retain_graph, identity_, [&] {
    try {
      for (size_t i = 0; i < edges.size(); ++i) {
        feed(edges[i], std::move(gradients.at(i)));
      }
      while (!ready_.empty()) {
        Node* node = ready_.top().second;
        ready_.pop();
        evaluate(std::move(tasks_.extract(node).mapped()), retain_graph);
        if (ready_.empty() || ready_.top().first != UINT64_MAX) {
          for (auto& [worker, parcel] : std::exchange(outbox_, {})) {
            deliver(worker, std::move(parcel));
          }
        }
      }
    } catch (...) {
      error = core.capture();
    }
  });
  if (error) {
    failed_ = true;
    std::rethrow_exception(error);
  }
  return tasks_.empty();
}

}  // namespace costep::rpc::detail
