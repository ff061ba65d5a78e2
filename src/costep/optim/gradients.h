#pragma once

// What an optimizer does with a gradient, other than update from it.

#include <ATen/core/Tensor.h>

#include "costep/optim/any_rule.h"

namespace costep::detail {

/// Refuses a gradient that does not fit parameter number `index`, and a
/// parameter that cannot be written.
void check_gradient(const char* rule, std::size_t index,
                    const at::Tensor& param, const at::Tensor& grad);

/// Refuses a gradient from elsewhere than `.grad` unless it has the dtype of
/// its parameter, or one that the parameter's `grad_dtype` allows.
void check_given_dtype(std::size_t index, const at::Tensor& param,
                       const at::Tensor& grad);

/// `grad` in a form that update_any() takes. Refuses a layout that the rule
/// does not.
at::Tensor usable_gradient(const ErasedRule& rule, std::size_t index,
                           const at::Tensor& grad);

/// Drops the `.grad` of `param`, or fills it with zeros.
void clear_gradient(const at::Tensor& param, bool set_to_none);

}  // namespace costep::detail
