#pragma once

#include <torch/csrc/autograd/function.h>

#include <cstdint>
#include <memory>

#include "costep/rpc/error.h"

namespace costep::rpc::detail {

/// An intrusive_ptr, or in older PyTorch a shared_ptr.
using NodePointer = decltype(torch::autograd::Edge::function);

template <class Node, class... Args>
NodePointer make_node(const Args&... args) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>) {
    return c10::make_intrusive<Node>(args...);
  } else {
    return std::make_shared<Node>(args...);
  }
}

/// For a node's destructor. If LibTorch has dropped the last reference,
/// ThreadSanitizer has not seen its acquire of the count, so this repeats it.
template <class Pointer = NodePointer>
void acquire_count([[maybe_unused]] torch::autograd::Node* node) {
#ifdef __SANITIZE_THREAD__
  if constexpr (requires { Pointer::reclaim(node); }) {
    Pointer borrowed = Pointer::reclaim(node);
    static_cast<void>(borrowed.is_uniquely_owned());
    borrowed.release();
  }
#endif
}

/// The grad_fn of a tensor that came from another worker. There is one for each
/// tensor, so that a pass reaches only those that it uses.
class Receive final : public torch::autograd::Node {
 public:
  struct Origin {
    uint64_t context;
    int worker;
    uint64_t send;
  };

  explicit Receive(Origin origin) : origin_(origin) {}
  ~Receive() override { acquire_count(this); }

  /// Makes a new leaf the output of a Receive.
  static void attach(at::Tensor leaf, Origin origin) {
    leaf.set_requires_grad(false);
    torch::autograd::create_gradient_edge(leaf, make_node<Receive>(origin));
  }

  const Origin& origin() const { return origin_; }
  std::string name() const override { return "RpcBackward"; }

 private:
  // A Pass sends the gradient on instead of calling this.
  torch::autograd::variable_list apply(
      torch::autograd::variable_list&&) override {
    refuse(
        "this graph goes on at another worker; call costep's ",
        "autograd.backward with the context, or detach the tensor that came ",
        "by RPC");
  }

  Origin origin_;
};

}  // namespace costep::rpc::detail
