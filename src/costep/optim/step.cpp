#include "costep/optim/step.h"

#include <ATen/MemoryOverlap.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <cmath>

#include "costep/error.h"
#include "costep/kernels/driver.h"
#include "costep/optim/inspect.h"

namespace costep::detail {
namespace {

/// What torch.nn.utils.clip_grad_norm_ adds to the norm before dividing.
constexpr double kNormEps = 1e-6;

void check_pair(const char* rule, std::size_t index, const at::Tensor& param,
                const at::Tensor& grad) {
  if (!same_sizes(grad, param)) {
    refuse(rule, ": the gradient of parameter ", index, " has shape ",
           grad.sizes(), ", but the parameter has ", param.sizes());
  }
  if (grad.dtype() != param.dtype() || grad.device() != param.device()) {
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

/// `grad` in a form that update_any() takes.
at::Tensor usable(const ErasedRule& rule, std::size_t index,
                  const at::Tensor& grad) {
  if (grad.layout() == at::kStrided) {
    if (rule.sparse == Sparse::kRowsOnly) {
      refuse(rule.name, " takes only sparse gradients, but that of parameter ",
             index, " is dense");
    }
    return grad;
  }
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

float& number_in(const at::Tensor& tensor) {
  return *static_cast<float*>(address_of(tensor));
}

double scale_for(const ParamGroup& group, double scale,
                 std::optional<double> norm) {
  if (group.max_grad_norm && std::isfinite(*group.max_grad_norm)) {
    // In this order a NaN passes through, as it does in clip_grad_norm_.
    scale *= std::min(*group.max_grad_norm / (*norm + kNormEps), 1.0);
  }
  return group.rule.erased().maximize ? -scale : scale;
}

}  // namespace

void check_step_options(const StepOptions& options) {
  if (!std::isfinite(options.grad_scale)) {
    refuse("grad_scale must be finite, but is ", options.grad_scale);
  }
  if (options.loss_scale &&
      (*options.loss_scale <= 0 || !std::isfinite(*options.loss_scale))) {
    refuse("loss_scale must be finite and above 0, but is ",
           *options.loss_scale);
  }
  if (options.grad_norm && *options.grad_norm < 0) {
    refuse("grad_norm must not be negative, but is ", *options.grad_norm);
  }
}

Step::Step(const Kernels& kernels, std::size_t capacity) : kernels_(kernels) {
  entries_.reserve(capacity);
}

void Step::add(const ParamGroup& group, std::size_t index,
               const at::Tensor& param, const at::Tensor& grad,
               ParamState& state, const Peers* peers) {
  const ErasedRule& rule = group.rule.erased();
  check_pair(rule.name, index, param, grad);
  const auto format = format_of(param.scalar_type(), group.master_weights);
  if (!format) {
    refuse(rule.name, ": parameter ", index, " is ", param.scalar_type(),
           ", but must be float16, bfloat16, float32, float64 or complex");
  }
  Entry entry{&group, &param, usable(rule, index, grad), &state, &state, {}};
  if (!state.fits(group, param)) {
    entry.next = &renewed_.emplace_front(state.completed(group, param, index));
    for (int k = 0; k < kMaxSlots; ++k) {
      entry.now.fresh |= rule.slots[k].used && !state.slots[k].defined();
    }
  }
  if (rule.counts_steps) {
    entry.now.step = number_in(entry.next->step) + 1;
  }
  if (rule.scalar_name != nullptr) {
    entry.now.scalar = static_cast<float>(
        rule.advance(number_in(entry.next->scalar), entry.now.step));
  }

  auto span = kernels_.aten && peers == nullptr
                  ? std::nullopt
                  : as_span({param, entry.grad, rule, *entry.next}, entry.now);
  if (peers != nullptr) {
    TORCH_INTERNAL_ASSERT(span.has_value());
    span->grad_copies = peers->grads;
    span->param_copies = peers->params;
  }
  if (span) {
    batch_for(group, *format).spans.push_back(*span);
  } else {
    unbatched_.push_back(entries_.size());
  }
  clips_ |= group.max_grad_norm.has_value();
  entries_.push_back(std::move(entry));
}

Step::Batch& Step::batch_for(const ParamGroup& group, kernels::Format format) {
  // Parameters arrive group by group, so earlier groups need no search.
  for (auto batch = batches_.rbegin();
       batch != batches_.rend() && batch->group == &group; ++batch) {
    if (batch->format == format) {
      return *batch;
    }
  }
  Batch& batch = batches_.emplace_back(Batch{&group, format, {}});
  batch.spans.reserve(std::min(group.params.size(), entries_.capacity()));
  return batch;
}

SquaredNorms Step::measure(double scale, bool all) const {
  SquaredNorms norms;
  const auto include = [&](const ParamGroup& group, const auto& squared_norm) {
    if (group.max_grad_norm) {
      norms.clipped += squared_norm();
    } else if (all) {
      norms.other += squared_norm();
    }
  };
  for (const Batch& batch : batches_) {
    include(*batch.group, [&] {
      return kernels::squared_norm(kernels_.isa, batch.format, scale,
                                   batch.spans);
    });
  }
  for (const std::size_t i : unbatched_) {
    include(*entries_[i].group, [&] {
      return squared_norm_any(kernels_, entries_[i].grad, scale);
    });
  }
  return norms;
}

StepResult Step::run(const StepOptions& options,
                     c10::function_ref<void(SquaredNorms&)> combine) {
  check_step_options(options);
  const double scale = options.grad_scale / options.loss_scale.value_or(1);
  SquaredNorms norms;
  if (options.loss_scale || (clips_ && !options.grad_norm)) {
    norms = measure(scale, options.loss_scale.has_value());
    if (combine) {
      combine(norms);
    }
  }
  StepResult result;
  if (clips_) {
    result.grad_norm = options.grad_norm.value_or(std::sqrt(norms.clipped));
  }
  result.skipped =
      options.loss_scale && !std::isfinite(norms.clipped + norms.other +
                                           options.grad_norm.value_or(0));
  if (result.skipped) {
    return result;
  }

  // These allocate and so can fail; they go first, while little has changed.
  for (const std::size_t i : unbatched_) {
    const Entry& entry = entries_[i];
    update_any(
        kernels_,
        {*entry.param, entry.grad, entry.group->rule.erased(), *entry.next},
        entry.now, scale_for(*entry.group, scale, result.grad_norm));
  }
  for (const Batch& batch : batches_) {
    const double factor = scale_for(*batch.group, scale, result.grad_norm);
    kernels::share_out(batch.format, batch.spans,
                       [&](std::span<const kernels::Span> share) {
                         batch.group->rule.erased().update(
                             kernels_.isa, batch.format, factor, share);
                       });
  }
  commit();
  return result;
}

void Step::commit() {
  for (const Entry& entry : entries_) {
    if (entry.next != entry.state) {
      *entry.state = std::move(*entry.next);
    }
    const ErasedRule& rule = entry.group->rule.erased();
    if (rule.counts_steps) {
      number_in(entry.state->step) = static_cast<float>(entry.now.step);
    }
    if (rule.scalar_name != nullptr) {
      number_in(entry.state->scalar) = static_cast<float>(entry.now.scalar);
    }
    // The kernels' writes bypass autograd, which must learn that what a graph
    // has saved is gone.
    entry.param->unsafeGetTensorImpl()->bump_version();
  }
}

}  // namespace costep::detail
