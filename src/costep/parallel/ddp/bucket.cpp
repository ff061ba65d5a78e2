#include "costep/parallel/ddp/bucket.h"

#include <ATen/ExpandUtils.h>
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <cstring>

#include "costep/base/streams.h"
#include "costep/kernels/copy.h"
#include "costep/optim/inspect.h"

namespace costep::detail {
namespace {

/// Makes sure that the member's loan is still in the bucket, and returns it.
const at::Tensor& loan_of(Bucket::Member& member) {
  if (member.loan.const_data_ptr() != member.view.const_data_ptr()) {
    member.loan = lend(member.view);
  }
  return member.loan;
}

/// Copies a dense gradient into its `view` in a block of `block_bytes`.
void copy_gradient(const at::Tensor& view, const at::Tensor& grad,
                   std::int64_t block_bytes) {
  // Below the first, ATen's call costs more than it can gain from its threads.
  // A block above the second has left the cache by the time it is read.
  constexpr std::size_t kSmall = 128 << 10;
  constexpr std::int64_t kUncached = 16 << 20;
  const std::size_t bytes = view.nbytes();
  if (bytes == 0 || !is_plain(grad) || grad.strides() != view.strides() ||
      (bytes > kSmall && at::get_num_threads() > 1)) {
    view.copy_(grad);
    return;
  }
  void* to = address_of(view);
  const void* from = address_of(grad);
  const auto distance =
      static_cast<std::size_t>(std::abs(reinterpret_cast<std::intptr_t>(to) -
                                        reinterpret_cast<std::intptr_t>(from)));
  if (bytes > kSmall && block_bytes >= kUncached && distance >= bytes) {
    kernels::copy_past_cache(to, from, bytes);
  } else {
    std::memmove(to, from, bytes);
  }
}

void require_like(const at::Tensor& view, const at::Tensor& grad,
                  const Trainable& trainable) {
  if (grad.sizes() != view.sizes() || grad.dtype() != view.dtype() ||
      grad.device() != view.device()) {
    refuse("the gradient of '", trainable.name, "' is ", grad.toString(),
           grad.sizes(), ", but was ", view.toString(), view.sizes(),
           " in the first pass; convert the model before it is wrapped");
  }
}

/// `grad` itself if it is laid out as on the other ranks, or else a copy.
at::Tensor as_dense(const Bucket::Member& member, const at::Tensor& grad) {
  const std::vector<std::int64_t>& strides = member.trainable.strides;
  if (grad.defined()) {
    require_like(member.view, grad, member.trainable);
    if (is_plain(grad) && grad.strides() == strides) {
      return grad;
    }
  }
  const at::Tensor dense =
      at::empty_strided(member.view.sizes(), strides, member.view.options());
  return grad.defined() ? dense.copy_(grad.to_dense()) : dense.zero_();
}

void collect_dense(Bucket::Member& member, at::Tensor& grad,
                   std::int64_t block_bytes) {
  const at::Tensor& view = member.view;
  if (!grad.defined()) {
    view.zero_();
    return;
  }
  if (grad.is_same(member.loan) && grad.is_same(loan_of(member))) {
    return;
  }
  require_like(view, grad, member.trainable);
  if (grad.is_sparse()) {
    view.zero_().add_(grad);
  } else {
    copy_gradient(view, grad.layout() == at::kStrided ? grad : grad.to_dense(),
                  block_bytes);
  }
  if (member.loan.defined()) {
    grad = loan_of(member);
  }
}

at::Tensor as_sparse(const Trainable& trainable, const at::Tensor& grad) {
  const at::Tensor& param = trainable.param;
  if (!grad.defined()) {
    return at::empty({0},
                     param.options().dtype(trainable.dtype).layout(at::kSparse))
        .sparse_resize_and_clear_(param.sizes(), trainable.sparse_dim,
                                  param.dim() - trainable.sparse_dim);
  }
  return grad.is_sparse() && grad.sparse_dim() == trainable.sparse_dim
             ? grad.detach()
             : grad.to_dense().to_sparse(trainable.sparse_dim);
}

}  // namespace

Trainable trainable_of(std::string name, const at::Tensor& param) {
  if ((!param.is_cpu() && !is_gpu(param.device())) ||
      param.layout() != at::kStrided ||
      param.key_set().has(c10::DispatchKey::Python)) {
    refuse("only plain, dense CPU and GPU tensors can be replicated, but '",
           name, "' is a ", param.toString(),
           param.key_set().has(c10::DispatchKey::Python) ? " subclass" : "");
  }
  return {std::move(name), param, param.sizes().vec(),
          param.is_non_overlapping_and_dense()
              ? param.strides().vec()
              : at::infer_dense_strides(param.sizes(), param.strides()),
          param.scalar_type()};
}

std::string describe(const Trainable& trainable) {
  return c10::str("'", trainable.name, "', ", trainable.param.scalar_type(),
                  trainable.param.sizes(), " with strides ",
                  at::IntArrayRef(trainable.strides),
                  trainable.param.is_cpu() ? "" : " on a GPU",
                  trainable.sparse_dim > 0 ? " and a sparse gradient" : "");
}

at::Tensor lend(const at::Tensor& tensor) {
  if (!tensor.is_cpu()) {
    return tensor.variable_data();
  }
  return at::from_blob(
      tensor.data_ptr(), tensor.sizes(), tensor.strides(), [tensor](void*) {},
      tensor.options(), tensor.device());
}

void Bucket::collect(std::size_t m) {
  const c10::NoGradGuard no_grad;
  Member& member = members[m];
  at::Tensor& grad = member.trainable.param.mutable_grad();
  member.present = grad.defined();
  if (kind == Kind::kSparse) {
    alone = as_sparse(member.trainable, grad);
  } else if (kind == Kind::kInPlace) {
    alone = as_dense(member, grad);
  } else {
    collect_dense(member, grad, block.bytes());
  }
  if (!flags.is_cpu()) {
    return;
  }
  auto* flag =
      static_cast<std::byte*>(flags.mutable_data_ptr()) + m * one.nbytes();
  if (member.present) {
    std::memcpy(flag, one.const_data_ptr(), one.nbytes());
  } else {
    std::memset(flag, 0, one.nbytes());
  }
}

void Bucket::collect_nothing() {
  if (kind == Kind::kSparse) {
    alone = as_sparse(members[0].trainable, {});
  } else if (kind == Kind::kInPlace) {
    alone = as_dense(members[0], {});
  }
}

void Bucket::post_flags() const {
  if (flags.is_cpu()) {
    return;
  }
  flags.fill_(1);
  for (std::size_t m = 0; m < members.size(); ++m) {
    if (!members[m].present) {
      flags[m].zero_();
    }
  }
}

void Bucket::deliver() {
  const c10::NoGradGuard no_grad;
  for (std::size_t m = 0; m < members.size(); ++m) {
    Member& member = members[m];
    at::Tensor& grad = member.trainable.param.mutable_grad();
    if (!any_rank_has(m, flags)) {
      alone.reset();
    } else if (kind == Kind::kInPlace && grad.defined() &&
               grad.layout() == at::kStrided) {
      // This copies nothing, unless collect() had to lay the gradient out anew.
      grad.copy_(std::exchange(alone, {}));
    } else if (kind != Kind::kCopied) {
      grad = std::exchange(alone, {});
    } else if (member.loan.defined()) {
      grad = loan_of(member);
    } else if (grad.defined() && grad.layout() == at::kStrided) {
      grad.copy_(member.view);
    } else {
      grad = member.view.clone();
    }
  }
}

bool Bucket::any_rank_has(std::size_t m, const at::Tensor& reduced) const {
  if (!reduced.is_cpu()) {
    return members[m].present || reduced[m].is_nonzero();
  }
  const auto* flag =
      static_cast<const unsigned char*>(reduced.const_data_ptr()) +
      m * reduced.itemsize();
  return std::any_of(flag, flag + reduced.itemsize(), std::identity{});
}

}  // namespace costep::detail
