#include "costep/averaging/stand_in.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/where.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

namespace costep::detail {

StandIn::StandIn(at::Tensor param, const at::Tensor& master)
    : param_(std::move(param)), tensor_(param_) {
  const at::ScalarType wide = at::toOpMathType(param_.scalar_type());
  if (wide == param_.scalar_type() || !param_.requires_grad()) {
    return;
  }
  const c10::InferenceMode lasting_tensors(false);
  const c10::NoGradGuard no_grad;
  if (master.defined() && master.scalar_type() == wide &&
      master.device() == param_.device() && master.sizes() == param_.sizes()) {
    master_ = master.variable_data();
    // As in a step, a parameter that was assigned wins over its master copy.
    master_.copy_(at::where(master_.to(param_.scalar_type()).eq(param_),
                            master_, param_));
    tensor_ = master_.variable_data();
  } else {
    tensor_ = param_.to(wide);
  }
  tensor_.set_requires_grad(true);
}

void StandIn::write_back() const {
  if (tensor_.is_same(param_)) {
    return;
  }
  const c10::NoGradGuard no_grad;
  // PyTorch's averagers move a tensor to new memory.
  if (master_.defined() && !master_.is_alias_of(tensor_)) {
    master_.copy_(tensor_);
  }
  param_.variable_data().copy_(tensor_);
}

}  // namespace costep::detail
