#include "costep/comm/functional/linear_map.h"

#include <torch/csrc/autograd/custom_function.h>

#include <atomic>

namespace costep::detail {
namespace {

std::atomic<void (*)()> translate_error = +[] {};

}  // namespace

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// The name appears in graphs and profiles.
struct Collective : torch::autograd::Function<Collective> {
  struct Adjoint : torch::CustomClassHolder {
    explicit Adjoint(TensorMap function) : map(std::move(function)) {}
    TensorMap map;
  };

  static at::Tensor forward(AutogradContext* context, const at::Tensor& x,
                            const TensorMap* map, TensorMap* adjoint) {
    context->saved_data["adjoint"] = c10::IValue::make_capsule(
        c10::make_intrusive<Adjoint>(std::move(*adjoint)));
    return (*map)(x);
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    const auto adjoint = c10::static_intrusive_pointer_cast<Adjoint>(
        context->saved_data["adjoint"].toCapsule());
    try {
      return {adjoint->map(grads[0]), {}, {}};
    } catch (...) {
      translate_error.load()();
      throw;
    }
  }
};

void translate_adjoint_errors(void (*translate)()) {
  translate_error = translate;
}

bool is_tracked(const at::Tensor& x) {
  return at::GradMode::is_enabled() && x.requires_grad();
}

at::Tensor apply_linear(const at::Tensor& x, bool forced, const TensorMap& map,
                        TensorMap adjoint) {
  if (is_tracked(x)) {
    return Collective::apply(x, &map, &adjoint);
  }
  if (forced && at::GradMode::is_enabled()) {
    return Collective::apply(x.detach().requires_grad_(), &map, &adjoint);
  }
  TORCH_CHECK_NOT_IMPLEMENTED(
      !x._fw_grad(0).defined(),
      "costep's collectives do not support forward-mode gradients");
  const at::NoGradGuard untracked;
  return map(x);
}

}  // namespace costep::detail
