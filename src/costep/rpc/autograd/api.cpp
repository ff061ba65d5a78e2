#include "costep/rpc/autograd.h"
#include "costep/rpc/autograd/backward.h"
#include "costep/rpc/autograd/context.h"
#include "costep/rpc/core/core.h"
#include "costep/rpc/core/scope.h"

namespace costep::autograd {

using rpc::detail::core_of;
using rpc::detail::Scope;

Context::Context(const rpc::Agent& agent) : Context(core_of(agent)) {}

Context::Context(rpc::detail::Core& core)
    : core_(core.shared_from_this()), context_(core.contexts().open()) {
  id_ = context_->id();
  outer_ = std::exchange(Scope::context_of_thread(), context_);
}

void Context::backward(const std::vector<at::Tensor>& roots,
                       bool retain_graph) const {
  rpc::detail::backward(*core_, id_, roots, retain_graph);
}

Gradients Context::gradients() const {
  return rpc::detail::gradients_of(*core_, id_);
}

void Context::close() {
  if (const auto context = std::exchange(context_, nullptr)) {
    if (Scope::context_of_thread() == context) {
      Scope::context_of_thread() = outer_.lock();
    }
    core_->contexts().forget(id_);
  }
}

void backward(const rpc::Agent& agent, uint64_t context_id,
              const std::vector<at::Tensor>& roots, bool retain_graph) {
  rpc::detail::backward(core_of(agent), context_id, roots, retain_graph);
}

void backward(uint64_t context_id, const rpc::RRef<at::Tensor>& root,
              bool retain_graph) {
  rpc::detail::backward_on_owner(context_id, root.reference(), retain_graph);
}

Gradients get_gradients(const rpc::Agent& agent, uint64_t context_id) {
  return rpc::detail::gradients_of(core_of(agent), context_id);
}

}  // namespace costep::autograd
