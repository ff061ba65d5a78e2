#pragma once

#include <ATen/core/Tensor.h>

namespace costep::detail {

/// The dtype in which `device` multiplies matrices fastest, of bfloat16 and
/// float32.
at::ScalarType fastest_dtype(c10::Device device);

/// The iteration X = a X + (b X X' + c (X X')^2) X, which moves the singular
/// values of X toward 1 and keeps its singular vectors.
///
/// A step multiplies X by a polynomial of its Gram matrix R = X X'. So within a
/// *run* of steps it is enough to follow R, and the product Q of those
/// polynomials, which are small if X is far from square. X = Q X ends the run.
/// All of these but X are symmetric, so about half of each product is left out.
struct NewtonSchulz {
  std::array<double, 3> coefficients;
  std::int64_t steps;

  /// `x` is a stack of matrices, none with a singular value above 1.
  at::Tensor operator()(at::Tensor x) const;

  /// About how many multiplications one matrix takes.
  double cost(std::int64_t rows, std::int64_t columns) const;

 private:
  std::int64_t longest_run(std::int64_t rows, std::int64_t columns,
                           at::ScalarType dtype) const;
};

}  // namespace costep::detail
