#include "costep/rpc/autograd/context.h"

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty_like.h>

#include "costep/base/torch_private.h"
#include "costep/rpc/autograd/pass.h"
#include "costep/rpc/core/core.h"

namespace costep::rpc::detail {
namespace {

using torch_private::is_tensor_stealable;

// The indices may be the user's own batch, so only the values are kept.
at::Tensor own_sparse(const at::Tensor& gradient,
                      const autograd::Gradients& others) {
  const at::Tensor values = gradient._values();
  const auto shares_values = [&](const auto& entry) {
    const at::Tensor& other = entry.second;
    return other.is_sparse() && other._values().is_alias_of(values);
  };
  if (!is_tensor_stealable(gradient) || !values.is_contiguous() ||
      std::ranges::any_of(others, shares_values)) {
    return gradient.clone();
  }
  return at::_sparse_coo_tensor_unsafe(gradient._indices().clone(), values,
                                       gradient.sizes(), gradient.options(),
                                       gradient.is_coalesced());
}

// A gradient may be an expanded view, or another leaf's too. As with `.grad`,
// the user may change it in place, and the optimizer wants the leaf's layout.
at::Tensor own_gradient(const at::Tensor& leaf, at::Tensor gradient) {
  if (gradient.layout() != at::kStrided || leaf.layout() != at::kStrided) {
    return gradient.clone();
  }
  const bool is_unshared =
      is_tensor_stealable(gradient) &&
      gradient.storage().use_count() == (gradient.is_view() ? 2 : 1) &&
      (!gradient.is_view() || gradient._base().use_count() == 1);
  if (is_unshared && gradient.strides() == leaf.strides()) {
    return gradient;
  }
  return at::empty_like(leaf, gradient.options()).copy_(gradient);
}

}  // namespace

Context::Context(Core& core, uint64_t id)
    : core_(core.shared_from_this()), id_(id) {
  core.contexts().count(+1);
}

Context::~Context() {
  for (const int peer : callees_) {
    core_->signal(peer, wire::Kind::kCloseContext, id_);
  }
  core_->contexts().count(-1);
}

void Context::add_callee(int peer) {
  const std::lock_guard lock(mutex_);
  callees_.insert(peer);
}

uint64_t Context::add_sends(const std::vector<at::Tensor>& tensors) {
  std::vector<torch::autograd::Edge> edges;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.requires_grad()) {
      edges.push_back(torch_private::gradient_edge(tensor));
    }
  }
  if (edges.empty()) {
    return 0;
  }
  const uint64_t first = core_->new_id(edges.size());
  const std::lock_guard lock(mutex_);
  for (size_t i = 0; i < edges.size(); ++i) {
    sends_.emplace(first + i, std::move(edges[i]));
  }
  return first;
}

std::vector<torch::autograd::Edge> Context::sends(
    const std::vector<uint64_t>& ids) {
  std::vector<torch::autograd::Edge> edges;
  edges.reserve(ids.size());
  const std::lock_guard lock(mutex_);
  for (const uint64_t id : ids) {
    const auto found = sends_.find(id);
    if (found == sends_.end()) {
      refuse("autograd context ", id_, " was released on ",
             core_->label(core_->rank()), " before this backward pass");
    }
    edges.push_back(found->second);
  }
  return edges;
}

size_t Context::send_count() {
  const std::lock_guard lock(mutex_);
  return sends_.size();
}

std::shared_ptr<Pass> Context::pass(uint64_t id) {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<Pass>& pass = passes_[id];
  if (!pass) {
    pass = std::make_shared<Pass>(*this);
  }
  return pass;
}

void Context::end_pass(uint64_t id) {
  decltype(passes_)::node_type entry;  // Dies after the lock.
  const std::lock_guard lock(mutex_);
  entry = passes_.extract(id);
}

void Context::accumulate(const at::Tensor& leaf, at::Tensor gradient) {
  const std::lock_guard lock(gradients_mutex_);
  if (const auto found = gradients_.find(leaf); found != gradients_.end()) {
    found->second = sum_of(found->second, gradient);
  } else if (gradient.is_sparse()) {
    gradients_.emplace(leaf, own_sparse(gradient, gradients_));
  } else {
    gradients_.emplace(leaf, own_gradient(leaf, std::move(gradient)));
  }
}

at::Tensor Context::swap_gradient(const at::Tensor& leaf, at::Tensor gradient) {
  const std::lock_guard lock(gradients_mutex_);
  const auto old = gradients_.extract(leaf);
  if (gradient.defined()) {
    gradients_.emplace(leaf, std::move(gradient));
  }
  return old ? old.mapped() : at::Tensor();
}

autograd::Gradients Context::gradients() {
  const std::lock_guard lock(gradients_mutex_);
  return gradients_;
}

std::vector<at::Tensor> Context::gradients(
    const std::vector<at::Tensor>& leaves) {
  std::vector<at::Tensor> found(leaves.size());
  const std::lock_guard lock(gradients_mutex_);
  for (size_t i = 0; i < leaves.size(); ++i) {
    if (const auto it = gradients_.find(leaves[i]); it != gradients_.end()) {
      found[i] = it->second;
    }
  }
  return found;
}

void Context::drop_gradients(const std::vector<at::Tensor>& leaves) {
  const std::lock_guard lock(gradients_mutex_);
  for (const at::Tensor& leaf : leaves) {
    gradients_.erase(leaf);
  }
}

}  // namespace costep::rpc::detail
