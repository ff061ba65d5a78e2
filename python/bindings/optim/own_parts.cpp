#include "bindings/optim/own_parts.h"

#include <ATen/ops/ones.h>

#include <algorithm>
#include <cmath>

#include "costep/optim/gradients.h"

namespace costep::python {
namespace {

/// Whether FSDP has sharded `param`, or a wrapper has been told to ignore it.
bool is_own_part(py::handle param) {
  const auto marks = py::reinterpret_steal<py::object>(
      PyObject_GenericGetDict(param.ptr(), nullptr));
  if (!marks) {
    throw py::error_already_set();
  }
  const auto has = [&](const char* mark) {
    return PyDict_GetItemString(marks.ptr(), mark) == Py_True;
  };
  return PyDict_Size(marks.ptr()) > 0 &&
         (has("_fsdp_flattened") || has("_ddp_ignored"));
}

/// The numbers of the trainable, clipped parameters that are known as parts.
std::vector<std::size_t> own_parts(const detail::OptimizerCore& core,
                                   py::handle source) {
  std::vector<std::size_t> parts;
  const py::list dicts = source.attr("param_groups");
  std::size_t first = 0;
  for (std::size_t g = 0; g < core.groups.size(); ++g) {
    const ParamGroup& group = core.groups[g];
    const py::list params = dicts[g]["params"];
    for (std::size_t i = 0; group.max_grad_norm && i < params.size(); ++i) {
      if (is_own_part(params[i]) && group.params.at(i).requires_grad()) {
        parts.push_back(first + i);
      }
    }
    first += group.params.size();
  }
  return parts;
}

}  // namespace

std::vector<double> squared_norms_by_kind(const detail::OptimizerCore& core,
                                          const std::vector<std::size_t>& kinds,
                                          std::span<const at::Tensor> grads,
                                          const StepOptions& options) {
  const py::gil_scoped_release released;
  double scale = 1 / options.loss_scale.value_or(1);
  if (options.scaler_scale.defined()) {
    scale /= at::Tensor(options.scaler_scale).item<double>();
  }
  std::vector<std::vector<detail::Gradient>> sorted(std::ranges::max(kinds) +
                                                    1);
  core.for_each_param(
      [&](const ParamGroup& group, std::size_t index, const at::Tensor& param) {
        const at::Tensor& grad = grads.empty() ? param.grad() : grads[index];
        if (grad.defined()) {
          detail::check_gradient(group.rule.erased().name, index, param, grad);
          sorted[kinds.at(index)].push_back({&group, grad, index});
        }
      });
  std::vector<double> norms(sorted.size());
  std::ranges::transform(sorted, norms.begin(), [&](const auto& kind) {
    return squared_norms(core.kernels, kind, scale, {.clipped = true}).clipped;
  });
  return norms;
}

void clip_across_ranks(Mirror& mirror, py::handle source,
                       std::span<const at::Tensor> grads,
                       StepOptions& options) {
  const detail::OptimizerCore& core = mirror.core();
  if (std::ranges::none_of(core.groups, [](const ParamGroup& group) {
        return group.max_grad_norm.has_value();
      })) {
    return;
  }
  const std::vector<std::size_t> parts = own_parts(core, source);
  if (parts.empty() && source.attr("grad_norm_group").is_none()) {
    return;
  }
  const py::object add_up = source.attr("_norm_across_ranks")(
      parts.empty() ? py::object(py::none()) : py::int_(parts.front()));
  if (add_up.is_none()) {
    return;
  }
  if (core.seals_gradients()) {
    detail::refuse(
        "grad_norm_group needs each gradient in .grad, which shard_gradients "
        "and in_backward do not leave there; fuse without them");
  }
  std::vector<std::size_t> kinds(core.states.size() + 1, 0);
  kinds.back() = 1;  // so that there are two, even without parts
  for (const std::size_t index : parts) {
    kinds[index] = 1;
  }
  const auto squares = squared_norms_by_kind(core, kinds, grads, options);
  const auto norm = add_up(squares[1], squares[0]).cast<double>();
  options.grad_norm = norm;
  // A rank whose own gradients are finite must not clip by a peer's overflow.
  if (!std::isfinite(norm) &&
      (options.loss_scale || options.found_inf.defined())) {
    options.found_inf = at::ones({});
  }
}

}  // namespace costep::python
