#include "costep/rules/adafactor.h"

#include <ATen/ops/linalg_vector_norm.h>

#include "costep/kernels/factored.h"
#include "costep/optim/inspect.h"
#include "costep/optim/operands.h"
#include "costep/rules/tensor_rule.h"

namespace costep {
namespace {

double spacing_of(at::ScalarType dtype) {
  switch (dtype) {
    case at::kDouble:
      return 0x1p-52;
    case at::kFloat:
      return 0x1p-23;
    default:
      return dtype == at::kHalf ? 0x1p-10 : 0x1p-7;
  }
}

/// The three passes over a stack of matrices: those of kernels::Factored on the
/// CPU, and elsewhere ATen's operations, none of which waits for the device.
class Passes {
 public:
  Passes(const WholeTensor& tensor, std::int64_t rows, std::int64_t columns)
      : param_(tensor.param.view({-1, rows, columns})),
        grad_(tensor.unscaled_grad.view_as(param_)),
        scale_(tensor.scale),
        is_fused_(detail::is_plain(param_) && !kernels_.aten),
        by_row(param_.new_empty({param_.size(0), rows, 1})),
        by_column(param_.new_empty({param_.size(0), 1, columns})) {}

  void sum_squares() const {
    if (is_fused_) {
      fused([](const auto& passes, auto*) { passes.sum_squares(); });
      return;
    }
    const at::Tensor squares = grad_.mul(scale_).square_();
    by_row.copy_(squares.sum(2, /*keepdim=*/true));
    by_column.copy_(squares.sum(1, /*keepdim=*/true));
  }

  at::Tensor rms_of_param() const {
    return is_fused_ ? rms(detail::squared_norm_any(kernels_, param_, 1))
                     : rms(param_);
  }

  at::Tensor rms_of_direction(double limit) {
    limit_ = limit;
    if (!is_fused_) {
      direction_ =
          by_row.mul(by_column).clamp_max_(limit).mul_(grad_).mul_(scale_);
      return rms(direction_);
    }
    double sum = 0;
    fused([&]<class T>(const auto& passes, T*) {
      sum = passes.squared_norm_of_direction(static_cast<T>(limit));
    });
    return rms(sum);
  }

  void move(double keep, const at::Tensor& rate) const {
    if (!is_fused_) {
      param_.mul_(keep).sub_(direction_.mul_(rate));
      return;
    }
    fused([&]<class T>(const auto& passes, T* param) {
      passes.move(param, static_cast<T>(limit_), static_cast<T>(keep),
                  static_cast<T>(rate.item<double>()));
    });
  }

 private:
  void fused(const auto& pass) const {
    const auto in = [&]<class T>(T) {
      pass(kernels::Factored<T>{kernels_.isa, param_.size(0), param_.size(1),
                                param_.size(2), grad_.const_data_ptr<T>(),
                                static_cast<T>(scale_),
                                by_row.mutable_data_ptr<T>(),
                                by_column.mutable_data_ptr<T>()},
           param_.mutable_data_ptr<T>());
    };
    param_.scalar_type() == at::kFloat ? in(float{}) : in(double{});
  }

  double count() const { return static_cast<double>(param_.numel()); }
  at::Tensor rms(double sum_of_squares) const {
    return param_.new_full({}, std::sqrt(sum_of_squares / count()));
  }
  at::Tensor rms(const at::Tensor& values) const {
    return at::linalg_vector_norm(values).div_(std::sqrt(count()));
  }

  const detail::Kernels kernels_;
  at::Tensor param_;
  at::Tensor grad_;
  double scale_;
  bool is_fused_;
  double limit_ = 0;
  at::Tensor direction_;

 public:
  at::Tensor by_row;
  at::Tensor by_column;
};

}  // namespace

std::optional<Shape> Adafactor::shape(int slot, Extents sizes) {
  if ((slot == 2) != (sizes.size() < 2)) {
    return std::nullopt;
  }
  Shape shape(sizes.begin(), sizes.end());
  if (slot < 2) {
    shape[shape.size() - 1 - slot] = 1;
  }
  return shape;
}

void Adafactor::update(const WholeTensor& tensor) const {
  // A vector is one row, whose columns keep its variances.
  const bool is_vector = tensor.param.dim() < 2;
  const std::int64_t rows = is_vector ? 1 : tensor.param.size(-2);
  const std::int64_t columns =
      is_vector ? tensor.param.numel() : tensor.param.size(-1);
  const double gain = std::pow(tensor.now.step, beta2_decay);
  const double floor = eps[0].value_or(spacing_of(tensor.stored_as));

  Passes passes(tensor, rows, columns);
  passes.sum_squares();
  const auto average = [&](int slot, const at::Tensor& sums,
                           std::int64_t terms) -> at::Tensor {
    return tensor.state[slot].view_as(sums).lerp_(sums.div_(terms), gain);
  };
  passes.by_column.copy_(average(is_vector ? 2 : 1, passes.by_column, rows))
      .rsqrt_();
  if (is_vector) {
    passes.by_row.fill_(1);
  } else {
    const at::Tensor variance = average(0, passes.by_row, columns);
    passes.by_row.copy_(variance)
        .div_(variance.mean(1, /*keepdim=*/true).clamp_min_(floor))
        .rsqrt_();
  }
  const at::Tensor rate =
      passes.rms_of_param()
          .clamp_min_(eps[1].value_or(0))
          .mul_(std::min(lr, 1 / std::sqrt(tensor.now.step)))
          .div_(passes.rms_of_direction(1 / floor).div_(d).clamp_min_(1));
  passes.move(1 - lr * weight_decay, rate);
}

}  // namespace costep
