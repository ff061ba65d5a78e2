#include "costep/rules/muon.h"

#include <ATen/ops/lerp.h>
#include <ATen/ops/linalg_vector_norm.h>

#include "costep/optim/whole/newton_schulz.h"
#include "costep/rules/tensor_rule.h"

namespace costep {
namespace {

/// A parameter as a stack of matrices.
struct Stack {
  std::int64_t count = 1;
  std::int64_t rows = 1;
  std::int64_t columns = 1;
  std::size_t row_dim;

  Stack(const Muon& rule, Extents sizes)
      : row_dim(rule.reshape == "stack" && sizes.size() > 2 ? sizes.size() - 2
                                                            : 0) {
    for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
      (dim < row_dim ? count : dim == row_dim ? rows : columns) *= sizes[dim];
    }
  }

  double rate_factor(const std::string& adjust_lr_fn) const {
    const double ratio =
        static_cast<double>(rows) / static_cast<double>(columns);
    if (adjust_lr_fn == "match_rms_adamw") {
      return 0.2 * std::sqrt(static_cast<double>(std::max(rows, columns)));
    }
    return std::sqrt(adjust_lr_fn == "original" ? std::max(ratio, 1.0) : ratio);
  }
};

at::Tensor norms_of(const at::Tensor& matrices) {
  return at::linalg_vector_norm(matrices, 2, {1, 2}, /*keepdim=*/true);
}

/// NorMuon's step. The floors keep zeros as they are.
void even_out_rows(const at::Tensor& x, const at::Tensor& variance,
                   double beta) {
  constexpr double kFloor = 1e-10;
  const at::Tensor before = norms_of(x);
  variance.lerp_(x.square().mean(2, /*keepdim=*/true), 1 - beta);
  x.div_(variance.sqrt().add_(kFloor));
  x.mul_(before.div_(norms_of(x).clamp_min_(kFloor)));
}

}  // namespace

std::optional<Shape> Muon::shape(int slot, Extents sizes) const {
  Shape shape(sizes.begin(), sizes.end());
  if (slot == 1 && !shape.empty()) {
    std::fill(shape.begin() + Stack(*this, sizes).row_dim + 1, shape.end(), 1);
  }
  return shape;
}

const char* Muon::refusal(Extents sizes) const {
  if (sizes.size() < 2) {
    return "Muon takes only matrices; give it to a group with the rule AdamW";
  }
  return sizes.size() > 2 && reshape == "none"
             ? "Muon takes only matrices, unless reshape is \"flatten\" for "
               "filters or \"stack\" for experts"
             : nullptr;
}

double Muon::cost(Extents sizes) const {
  const Stack stack(*this, sizes);
  return static_cast<double>(stack.count) *
         detail::NewtonSchulz{ns_coefficients, ns_steps}.cost(stack.rows,
                                                              stack.columns);
}

void Muon::update(std::span<const WholeTensor> batch) const {
  const at::Tensor& first = batch.front().param;
  const Stack stack(*this, first.sizes());
  at::Tensor all = first.new_empty(
      {std::ssize(batch) * stack.count, stack.rows, stack.columns});
  const auto part = [&](const WholeTensor& tensor) {
    return all.narrow(0, (&tensor - batch.data()) * stack.count, stack.count);
  };
  for (const WholeTensor& tensor : batch) {
    const at::Tensor grad = tensor.grad();
    const at::Tensor& buffer = tensor.state[0].lerp_(grad, 1 - momentum);
    at::Tensor own = part(tensor).view_as(grad);
    nesterov ? at::lerp_out(own, grad, buffer, momentum) : own.copy_(buffer);
    part(tensor).div_(norms_of(part(tensor)).clamp_min_(eps));
  }

  at::ScalarType dtype =
      ns_precision == "bfloat16" ? at::kBFloat16 : at::kFloat;
  if (ns_precision == "fastest") {
    dtype = first.scalar_type() == at::kDouble
                ? at::kDouble
                : detail::fastest_dtype(first.device());
  }
  all = detail::NewtonSchulz{ns_coefficients, ns_steps}(all.to(dtype))
            .to(first.scalar_type());

  for (const WholeTensor& tensor : batch) {
    if (normuon) {
      even_out_rows(part(tensor), tensor.state[1].view({-1, stack.rows, 1}),
                    normuon_beta);
    }
    tensor.param.mul_(1 - lr * weight_decay)
        .add_(part(tensor).view_as(tensor.param),
              -lr * stack.rate_factor(adjust_lr_fn));
  }
}

}  // namespace costep
