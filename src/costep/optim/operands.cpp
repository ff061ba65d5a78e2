#include "costep/optim/operands.h"

#include <ATen/OpMathType.h>
#include <ATen/core/List.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <unordered_map>

#include "costep/detail/optim/tensor_number.h"
#include "costep/kernels/driver.h"
#include "costep/optim/inspect.h"
#include "costep/optim/packs.h"

namespace costep::detail {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;
using Tensors = std::vector<at::Tensor>;

/// The most elements that are staged at a time, so that they stay in cache.
constexpr std::int64_t kSlab = 65536;

/// Whether a copy of `tensor` would be plain.
bool is_stageable(const at::Tensor& tensor) {
  constexpr DispatchKeySet kLazy{DispatchKey::Conjugate, DispatchKey::Negative,
                                 DispatchKey::ZeroTensor};
  return tensor.key_set() - kHarmlessKeys - kLazy ==
         DispatchKeySet(DispatchKey::CPU);
}

bool lies_like(const at::Tensor& tensor, const at::Tensor& param) {
  if (tensor.key_set() - kHarmlessKeys != param.key_set() - kHarmlessKeys) {
    return false;
  }
  if (param.is_contiguous()) {
    return tensor.is_contiguous();
  }
  for (std::int64_t dim = 0; dim < param.dim(); ++dim) {
    if (param.size(dim) != 1 && param.stride(dim) != tensor.stride(dim)) {
      return false;
    }
  }
  return true;
}

/// The gradient, the parameter, and then the state that is in use.
Tensors flatten(const UpdateOperands& operands) {
  Tensors tensors{operands.grad, operands.param};
  for (int k = 0; k < kMaxSlots; ++k) {
    if (operands.rule.slots[k].used) {
      tensors.push_back(operands.state.slots[k]);
    }
  }
  if (operands.state.master.defined()) {
    tensors.push_back(operands.state.master);
  }
  return tensors;
}

/// The state in tensors that are ordered as flatten() orders them.
ParamState state_in(const Tensors& tensors, const ErasedRule& rule) {
  ParamState state;
  auto next = tensors.begin() + 2;
  for (int k = 0; k < kMaxSlots; ++k) {
    if (rule.slots[k].used) {
      state.slots[k] = *next++;
    }
  }
  if (next != tensors.end()) {
    state.master = *next;
  }
  return state;
}

Tensors map(Tensors tensors, const auto& change) {
  std::ranges::transform(tensors, tensors.begin(), change);
  return tensors;
}

/// Calls `work` with matching pieces of tensors, of at most kSlab elements.
void for_each_slab(const Tensors& tensors,
                   c10::function_ref<void(const Tensors&)> work) {
  const at::Tensor& first = tensors.front();
  if (first.numel() <= kSlab) {
    work(tensors);
    return;
  }
  const std::int64_t length = first.size(0);
  const std::int64_t rows = kSlab / (first.numel() / length);
  for (std::int64_t at = 0; at < length;
       at += std::max<std::int64_t>(rows, 1)) {
    const auto piece = [&](const at::Tensor& tensor) {
      return rows == 0 ? tensor.select(0, at) : tensor.slice(0, at, at + rows);
    };
    for_each_slab(map(tensors, piece), work);
  }
}

/// Views whose dimensions run from the longest stride of `like` to its
/// shortest.
Tensors in_memory_order(const Tensors& tensors, const at::Tensor& like) {
  std::vector<std::int64_t> order(like.dim());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{},
                           [&](std::int64_t dim) { return like.stride(dim); });
  return map(tensors,
             [&](const at::Tensor& tensor) { return tensor.permute(order); });
}

at::Tensor staged(const at::Tensor& tensor) {
  return is_plain(tensor) && tensor.is_contiguous()
             ? tensor
             : at::empty(tensor.sizes(), tensor.options()).copy_(tensor);
}

void update_staged(const Kernels& kernels, const ErasedRule& rule,
                   const Tensors& tensors, const Rounding& rounding,
                   const Progress& now, double scale) {
  Tensors dense = map(tensors, staged);
  dense[0] = dense[0].to(dense[1].scalar_type());
  const ParamState state = state_in(dense, rule);
  const kernels::Span span =
      *as_span({dense[1], dense[0], rule, state, rounding}, now);
  update_spans(kernels, rule,
               *format_of(dense[1].scalar_type(), state.master.defined()),
               rounding.coding, scale, {&span, 1});
  for (std::size_t i = 1; i < tensors.size(); ++i) {
    if (!tensors[i].is_same(dense[i])) {
      tensors[i].copy_(dense[i]);
    }
  }
}

/// The real numbers in `tensor`, in the precision that rules compute in.
at::Tensor widened(const at::Tensor& tensor) {
  const at::Tensor real =
      tensor.is_complex() ? at::view_as_real(tensor.resolve_conj()) : tensor;
  return real.to(at::toOpMathType(real.scalar_type()));
}

/// `number` as a tensor like `param`, in the precision that rules compute in.
at::Tensor result_in(const TensorNumber& number, const at::Tensor& param) {
  at::Tensor value(number.tensor());
  if (!value.defined()) {
    value = widened(param.detach()).clone().fill_(number.constant());
  }
  return param.is_complex() ? at::view_as_complex(value.contiguous()) : value;
}

void update_in_aten(const Kernels& kernels, const ErasedRule& rule,
                    const Tensors& tensors, const Rounding& rounding,
                    const Progress& now, double scale) {
  const at::Tensor& param = tensors[1];
  const ParamState state = state_in(tensors, rule);
  const at::ScalarType wide = at::toOpMathType(param.scalar_type());
  // Copies, so that no store below changes a value that awaits its own, or that
  // autograd has saved.
  const at::Tensor weights = widened(exact_values(param, state));
  TensorNumber value(c10::GradMode::is_enabled() ? weights.clone() : weights);
  std::array<TensorNumber, kMaxSlots> slots;
  for (int k = 0; k < kMaxSlots; ++k) {
    if (state.slots[k].defined()) {
      slots[k] = TensorNumber(
          widened(decoded(kernels, state.slots[k], rule.slots[k], param.sizes())
                      .to(wide, /*non_blocking=*/false, /*copy=*/true)));
    }
  }
  const at::Tensor grad = widened(tensors[0].to(wide));
  const bool as_it_is = scale == 1 && !c10::GradMode::is_enabled();
  rule.update(now, value, TensorNumber(as_it_is ? grad : grad.mul(scale)),
              slots.data());
  for (int k = 0; k < kMaxSlots; ++k) {
    if (state.slots[k].defined()) {
      rounding.store_slot(kernels, k, state.slots[k],
                          result_in(slots[k], param));
    }
  }
  if (state.master.defined()) {
    state.master.copy_(result_in(value, param));
  }
  rounding.store_param(kernels, param, result_in(value, param));
}

void update_dense(const Kernels& kernels, const ErasedRule& rule,
                  const Tensors& tensors, const Rounding& rounding,
                  const Progress& now, double scale) {
  // The kernels read a gradient in its parameter's dtype. Rounding it to half
  // precision would lose what a wider `grad_dtype` is for.
  const at::ScalarType dtype = tensors[1].scalar_type();
  const bool has_kernel =
      (tensors[0].scalar_type() == dtype || at::toOpMathType(dtype) == dtype) &&
      (!rounding.coding || dtype != at::kDouble);
  const auto staged_update = [&](const Tensors& part) {
    update_staged(kernels, rule, part, rounding, now, scale);
  };
  if (kernels.aten || !has_kernel ||
      !std::ranges::all_of(tensors, is_stageable)) {
    update_in_aten(kernels, rule, tensors, rounding, now, scale);
  } else if (rounding.coding) {  // which counts positions in row-major order
    staged_update(tensors);
  } else {
    for_each_slab(in_memory_order(tensors, tensors[1]), staged_update);
  }
}

double squared_norm_staged(const Kernels& kernels, const at::Tensor& values,
                           double scale) {
  double total = 0;
  for_each_slab(in_memory_order({values}, values), [&](const Tensors& slab) {
    const at::Tensor dense = staged(slab.front());
    const kernels::Span span{.size = real_numel(dense),
                             .grad = dense.const_data_ptr()};
    total += kernels::squared_norm(
        kernels.isa, *format_of(dense.scalar_type(), false), scale, {&span, 1});
  });
  return total;
}

}  // namespace

std::optional<kernels::Format> format_of(c10::ScalarType dtype, bool master) {
  using kernels::Format;
  switch (c10::toRealValueType(dtype)) {
    case at::kFloat:
      return Format::kFloat;
    case at::kDouble:
      return Format::kDouble;
    case at::kBFloat16:
      return master ? Format::kBFloat16Master : Format::kBFloat16;
    case at::kHalf:
      return master ? Format::kHalfMaster : Format::kHalf;
    default:
      return std::nullopt;
  }
}

std::optional<kernels::Span> as_span(const UpdateOperands& operands,
                                     const Progress& now) {
  const auto& [param, grad, rule, state, rounding] = operands;
  if (rounding.coding &&
      (!param.is_contiguous() || param.scalar_type() == at::kDouble)) {
    return std::nullopt;
  }
  if (!param.is_non_overlapping_and_dense() || grad.dtype() != param.dtype() ||
      !lies_like(grad, param)) {
    return std::nullopt;
  }
  kernels::Span span{.size = real_numel(param),
                     .param = address_of(param),
                     .grad = address_of(grad),
                     .progress = now,
                     .position = rounding.dither.position,
                     .key = rounding.dither.key};
  for (int k = 0; k < kMaxSlots; ++k) {
    if (rule.slots[k].used) {
      if (!lies_like(state.slots[k], param)) {
        return std::nullopt;
      }
      span.slots[k] = address_of(state.slots[k]);
    }
  }
  if (state.master.defined()) {
    if (!lies_like(state.master, param)) {
      return std::nullopt;
    }
    span.master = static_cast<float*>(address_of(state.master));
  }
  return span;
}

at::Tensor exact_values(const at::Tensor& param, const ParamState& state) {
  return state.master.defined()
             ? state.master.where(
                   state.master.to(param.scalar_type()).eq(param), param)
             : param;
}

void update_spans(const Kernels& kernels, const ErasedRule& rule,
                  kernels::Format format,
                  const std::optional<kernels::Coding>& coding, double scale,
                  std::span<const kernels::Span> spans) {
  if (!coding) {
    rule.update(kernels.isa, format, scale, spans);
    return;
  }
  for (const kernels::Span& span : spans) {
    kernels::update_coded(kernels.isa, format, *coding, span,
                          [&](kernels::Format wide, const kernels::Span& tile) {
                            rule.update(kernels.isa, wide, scale, {&tile, 1});
                          });
  }
}

void update_list(const Kernels& kernels, std::span<const UpdateOperands> list,
                 const Progress& now, double scale) {
  const c10::NoGradGuard no_grad;
  std::vector<Tensors> rows;
  std::vector<kernels::Span> spans;
  for (const UpdateOperands& operands : list) {
    rows.push_back(flatten(operands));
    spans.push_back(as_span(operands, now).value());
  }
  // Parameters that share memory take turns, lest one's update be lost.
  const auto format =
      format_of(list[0].param.scalar_type(), list[0].state.master.defined());
  const std::size_t together =
      kernels::any_overlap(format.value(), spans) ? 1 : rows.size();
  for (std::size_t first = 0; first < rows.size(); first += together) {
    for_each_pack(std::span(rows).subspan(first, together), 1,
                  [&](const Tensors& pack) {
                    update_in_aten(kernels, list[0].rule, pack, {}, now, scale);
                  });
  }
}

void update_differentiably(const Kernels& kernels,
                           const UpdateOperands& operands, const Progress& now,
                           double scale) {
  const c10::AutoGradMode under_autograd(true);
  update_in_aten(kernels, operands.rule, flatten(operands), {}, now, scale);
}

void update_any(const Kernels& kernels, const UpdateOperands& operands,
                const Progress& now, double scale) {
  const c10::NoGradGuard no_grad;
  const Tensors whole = flatten(operands);
  if (!operands.grad.is_sparse()) {
    update_dense(kernels, operands.rule, whole, operands.rounding, now, scale);
    return;
  }
  c10::List<std::optional<at::Tensor>> where;
  for (const at::Tensor& along : operands.grad._indices().unbind()) {
    where.push_back(along);
  }
  const Tensors rows = map(whole, [&](const at::Tensor& tensor) {
    return tensor.is_sparse() ? tensor._values() : tensor.index(where);
  });
  update_dense(kernels, operands.rule, rows, operands.rounding, now, scale);
  for (std::size_t i = 1; i < whole.size(); ++i) {
    whole[i].index_put_(where, rows[i]);
  }
}

double squared_norm_any(const Kernels& kernels, at::TensorList grads,
                        double scale) {
  const c10::NoGradGuard no_grad;
  double total = 0;
  std::unordered_map<c10::Device, Tensors> on_gpus;  // each is waited for once
  const auto add = [&](const Tensors& row) {
    const at::Tensor square =
        at::linalg_vector_norm(widened(row[0]).mul(scale)).square();
    if (is_plain_on_gpu(square)) {
      on_gpus[square.device()].push_back(square.to(at::kDouble));
    } else {
      total += square.item<double>();
    }
  };
  std::map<std::tuple<at::ScalarType, at::DeviceType, int>,
           std::vector<Tensors>>
      lists;
  for (const at::Tensor& grad : grads) {
    const at::Tensor values = grad.is_sparse() ? grad._values() : grad;
    if (!kernels.aten && is_stageable(values)) {
      total += squared_norm_staged(kernels, values, scale);
    } else if (has_memory(values) && values.is_non_overlapping_and_dense()) {
      lists[{values.scalar_type(), values.device().type(), values.get_device()}]
          .push_back({values});
    } else {
      add({values});
    }
  }
  for (const auto& [kind, rows] : lists) {
    for_each_pack(rows, 1, add);
  }
  for (const auto& [device, squares] : on_gpus) {
    total += at::stack(squares).sum().item<double>();
  }
  return total;
}

}  // namespace costep::detail
