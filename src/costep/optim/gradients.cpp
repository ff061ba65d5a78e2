#include "costep/optim/gradients.h"

#include <ATen/MemoryOverlap.h>
#include <c10/core/InferenceMode.h>

#include "costep/optim/inspect.h"
#include "costep/optim/operands.h"

namespace costep::detail {
namespace {

[[gnu::noinline]] at::Tensor usable_sparse(const ErasedRule& rule,
                                           std::size_t index,
                                           const at::Tensor& grad) {
  if (!grad.is_sparse() || rule.sparse == Sparse::kRefused) {
    refuse(rule.name,
           " does not support sparse gradients, but that of parameter ", index,
           " has the layout ", grad.layout(),
           "; SGD, Adagrad and SparseAdam take COO gradients");
  }
  const at::Tensor detached = grad.detach();
  for (std::int64_t dim = 0;
       grad.is_cpu() && grad._nnz() > 0 && dim < grad.sparse_dim(); ++dim) {
    const auto [low, high] = detached._indices()[dim].aminmax();
    if (low.item<std::int64_t>() < 0 ||
        high.item<std::int64_t>() >= grad.size(dim)) {
      refuse(rule.name, ": the sparse gradient of parameter ", index,
             " has an index outside its shape ", grad.sizes());
    }
  }
  return rule.sparse == Sparse::kDensified || grad.sparse_dim() == 0
             ? detached.to_dense()
             : detached.coalesce();
}

[[gnu::noinline]] bool is_convertible(const at::Tensor& grad,
                                      const at::Tensor& param) {
  return grad.is_complex() == param.is_complex() &&
         format_of(grad.scalar_type(), false).has_value();
}

}  // namespace

void check_gradient(const char* rule, std::size_t index,
                    const at::Tensor& param, const at::Tensor& grad) {
  if (!same_sizes(grad, param)) {
    refuse(rule, ": the gradient of parameter ", index, " has shape ",
           grad.sizes(), ", but the parameter has ", param.sizes());
  }
  if ((grad.dtype() != param.dtype() && !is_convertible(grad, param)) ||
      grad.device() != param.device()) {
    refuse(rule, ": the gradient of parameter ", index, " is ",
           grad.scalar_type(), " on ", grad.device(), ", but the parameter is ",
           param.scalar_type(), " on ", param.device());
  }
  if (!param.is_contiguous() &&
      at::has_internal_overlap(param) == at::MemOverlap::Yes) {
    refuse(rule, ": elements of parameter ", index, " share memory; clone it");
  }
  if (param.is_inference() && !c10::InferenceMode::is_enabled()) {
    refuse(rule, ": parameter ", index,
           " was created in inference mode, and cannot change outside it");
  }
}

void check_given_dtype(std::size_t index, const at::Tensor& param,
                       const at::Tensor& grad) {
  if (!grad.defined() || grad.dtype() == param.dtype()) {
    return;
  }
  if (!param.requires_grad() ||
      param.grad_dtype().value_or(grad.scalar_type()) != grad.scalar_type()) {
    refuse("the gradient of parameter ", index, " is ", grad.scalar_type(),
           ", but the parameter is ", param.scalar_type(),
           "; convert the gradient, or set the parameter's grad_dtype");
  }
}

at::Tensor usable_gradient(const ErasedRule& rule, std::size_t index,
                           const at::Tensor& grad) {
  if (grad.layout() == at::kStrided) {
    if (rule.sparse == Sparse::kRowsOnly) {
      refuse(rule.name, " takes only sparse gradients, but that of parameter ",
             index, " is dense");
    }
    return grad;
  }
  return usable_sparse(rule, index, grad);
}

void clear_gradient(const at::Tensor& param, bool set_to_none) {
  if (!param.grad().defined()) {
    return;
  }
  at::Tensor& grad = param.mutable_grad();
  if (set_to_none) {
    grad.reset();
    return;
  }
  if (grad.requires_grad()) {
    grad.detach_();
  }
  grad.zero_();
}

}  // namespace costep::detail
