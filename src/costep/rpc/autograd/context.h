#pragma once

#include <torch/csrc/autograd/edge.h>

#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <unordered_map>
#include <vector>

#include "costep/rpc/gradients.h"

namespace costep::rpc::detail {

class Core;
class Pass;

/// One worker's part of an autograd context: the tensors that it has sent, and
/// the gradients of its leaves. Use it without the GIL.
///
/// A *send* is a tensor that has left this worker and requires a gradient. It
/// gets a number, under which the context keeps its edge into the local graph.
/// On the other worker, the copy's grad_fn is a Receive with that number, by
/// which a backward pass returns the gradient.
class Context {
 public:
  Context(Core& core, uint64_t id);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  Core& core() const { return *core_; }
  uint64_t id() const { return id_; }

  /// `peer` is to be told when this closes.
  void add_callee(int peer);

  /// Numbers those of `tensors` that require gradients. Returns the first
  /// number, or 0 if there is none.
  uint64_t add_sends(const std::vector<at::Tensor>& tensors);

  /// Where the gradients of those sends go.
  std::vector<torch::autograd::Edge> sends(const std::vector<uint64_t>& ids);
  size_t send_count();

  /// The backward pass of that id, which is made if it is new.
  std::shared_ptr<Pass> pass(uint64_t id);
  void end_pass(uint64_t id);

  void accumulate(const at::Tensor& leaf, at::Tensor gradient);
  autograd::Gradients gradients();

  /// Replaces a leaf's gradient, and returns the old. Either may be undefined.
  at::Tensor swap_gradient(const at::Tensor& leaf, at::Tensor gradient);

  /// A gradient, or an undefined tensor, for each leaf.
  std::vector<at::Tensor> gradients(const std::vector<at::Tensor>& leaves);
  void drop_gradients(const std::vector<at::Tensor>& leaves);

 private:
  const std::shared_ptr<Core> core_;
  const uint64_t id_;

  // The transport's thread takes this one, so no tensor dies under it.
  std::mutex mutex_;
  std::set<int> callees_;
  std::unordered_map<uint64_t, torch::autograd::Edge> sends_;
  std::map<uint64_t, std::shared_ptr<Pass>> passes_;

  std::mutex gradients_mutex_;
  autograd::Gradients gradients_;
};

}  // namespace costep::rpc::detail
