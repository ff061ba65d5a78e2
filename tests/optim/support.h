#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/ops/allclose.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/randn_like.h>
#include <gmock/gmock.h>

#include <vector>

#include "costep/error.h"
#include "costep/optim/optimizer.h"

namespace costep::testing {

using Tensors = std::vector<at::Tensor>;

/// Leaves of several shapes, with distinct values.
inline Tensors random_params(c10::ScalarType dtype = at::kDouble) {
  return {at::randn({5, 7}, dtype).requires_grad_(),
          at::randn({19}, dtype).requires_grad_(),
          at::randn({}, dtype).requires_grad_()};
}

inline Tensors clones_of(const Tensors& params) {
  Tensors clones;
  for (const at::Tensor& param : params) {
    clones.push_back(
        param.detach().clone().requires_grad_(param.requires_grad()));
  }
  return clones;
}

inline Tensors random_like(const Tensors& params) {
  Tensors grads;
  for (const at::Tensor& param : params) {
    grads.push_back(at::randn_like(param));
  }
  return grads;
}

inline void set_grads(const Tensors& params, const Tensors& grads) {
  for (std::size_t i = 0; i < params.size(); ++i) {
    params[i].mutable_grad() = grads[i].clone();
  }
}

/// With no tolerance, the values must be equal.
inline ::testing::AssertionResult close(const Tensors& actual,
                                        const Tensors& expected,
                                        double tolerance = 0) {
  if (actual.size() != expected.size()) {
    return ::testing::AssertionFailure()
           << actual.size() << " tensors, not " << expected.size();
  }
  for (std::size_t i = 0; i < actual.size(); ++i) {
    if (!at::allclose(actual[i], expected[i], tolerance, tolerance)) {
      return ::testing::AssertionFailure()
             << "tensor " << i << " is off by "
             << actual[i].sub(expected[i]).abs().max().item<double>();
    }
  }
  return ::testing::AssertionSuccess();
}

/// Matches a function that throws a UsageError containing `text`.
inline auto refuses(const std::string& text) {
  return ::testing::ThrowsMessage<UsageError>(::testing::HasSubstr(text));
}

}  // namespace costep::testing
