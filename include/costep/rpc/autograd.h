#pragma once

// Backward passes that cross workers.
//
//     autograd::Context context(agent);
//     Tensor loss = agent.rpc_sync<Tensor>("server", "forward", x).sum();
//     context.backward({loss});
//     optimizer.step(context);

#include <cstdint>
#include <memory>
#include <vector>

#include "costep/rpc/agent.h"
#include "costep/rpc/gradients.h"

namespace costep::rpc::detail {
class Context;
}

namespace costep::autograd {

/// While one is open, the calls that its thread makes carry gradients, and so
/// do the calls that they make. It collects the gradients on every worker.
class Context {
 public:
  [[nodiscard]] explicit Context(const rpc::Agent& agent);

  /// For the bindings.
  explicit Context(rpc::detail::Core& core);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context() { close(); }

  /// Names the context on every worker.
  uint64_t id() const { return id_; }

  /// backward() and get_gradients() below, in this context.
  void backward(const std::vector<at::Tensor>& roots,
                bool retain_graph = false) const;
  Gradients gradients() const;

  /// Frees the context on every worker that it reached. Call it, or let the
  /// object die, on the thread that made it.
  void close();

 private:
  std::shared_ptr<rpc::detail::Core> core_;
  uint64_t id_;
  std::shared_ptr<rpc::detail::Context> context_;
  std::weak_ptr<rpc::detail::Context> outer_;
};

/// Adds the gradients of the scalars `roots` to the context, on every worker
/// that has a leaf of theirs, and leaves `.grad` alone. It returns when all are
/// done, and throws if any has failed.
void backward(const rpc::Agent& agent, uint64_t context_id,
              const std::vector<at::Tensor>& roots, bool retain_graph = false);

/// The same from the value of `root`, on its owner.
void backward(uint64_t context_id, const rpc::RRef<at::Tensor>& root,
              bool retain_graph = false);

/// The gradients that the context has collected on this worker.
Gradients get_gradients(const rpc::Agent& agent, uint64_t context_id);

}  // namespace costep::autograd
