#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <queue>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "costep/optim/backward_watch.h"
#include "costep/rpc/autograd/receive.h"
#include "costep/rpc/autograd/weights.h"

namespace costep::rpc::detail {

class Context;

/// The sum of two gradients, of which either may be sparse or undefined.
at::Tensor sum_of(const at::Tensor& a, const at::Tensor& b);

/// Gradients for the sends of one worker; see Context.
struct Parcel {
  std::vector<uint64_t> sends;
  std::vector<at::Tensor> gradients;

  auto fields() { return std::tie(sends, gradients); }
};

/// One worker's part of one backward pass. First it is told every edge at which
/// a gradient will come in. Then, as gradients do, it runs each node once, when
/// all of the node's inputs are there. It never waits for one.
class Pass {
 public:
  using Edges = std::vector<torch::autograd::Edge>;
  using Deliver = std::function<void(int worker, Parcel)>;

  /// Each run() is a task of its own in PyTorch's engine. All of them report
  /// this id and these nodes, so that hooks see one pass.
  struct Identity {
    std::optional<uint64_t> id;
    std::unordered_set<torch::autograd::Node*> nodes;
  };

  explicit Pass(Context& context) : context_(context) {}

  /// Expects a gradient at each edge. Returns, by worker, the sends that the
  /// graph below them newly leads to.
  std::map<int, std::vector<uint64_t>> expect(const Edges& edges);

  /// Runs all that `gradients` make ready, and hands over what is for other
  /// workers as soon as it is known. Returns whether the pass is complete here.
  bool run(const Edges& edges, std::vector<at::Tensor> gradients,
           bool retain_graph, const Deliver& deliver);

  /// Once the pass is complete here, has data parallel wrappers average the
  /// context's gradients. That waits for their other ranks.
  void tell_listeners();

 private:
  struct Task {
    NodePointer node;
    int missing = 0;
    std::vector<at::Tensor> inputs;
  };

  void follow_listener(torch::autograd::Node& accumulator,
                       const at::Tensor& leaf);
  void feed(const torch::autograd::Edge& edge, at::Tensor gradient);
  void evaluate(Task task, bool retain_graph);

  Context& context_;
  std::mutex mutex_;
  Identity identity_;
  std::unordered_map<torch::autograd::Node*, Task> tasks_;
  // The latest node runs first, as in PyTorch, which frees memory early.
  std::priority_queue<std::pair<uint64_t, torch::autograd::Node*>> ready_;
  std::map<int, Parcel> outbox_;
  std::vector<std::shared_ptr<Weight>> weights_;
  std::vector<std::shared_ptr<costep::detail::BackwardListener>> listeners_;
  bool failed_ = false;
};

}  // namespace costep::rpc::detail
