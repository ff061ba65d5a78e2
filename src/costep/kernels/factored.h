#pragma once

// The passes of Adafactor over a stack of contiguous matrices on the CPU. Their
// bits depend on neither the number of threads nor the instruction set.

#include <cstdint>

#include "costep/detail/kernels/isa.h"

namespace costep::kernels {

template <class T>
struct Factored {
  Isa isa;
  std::int64_t count, rows, columns;
  const T* grad;
  T scale;  ///< of the gradient

  /// A number for each row and for each column of each matrix.
  T* by_row;
  T* by_column;

  /// Writes the sums of the squared gradients there.
  void sum_squares() const;

  // From here on those are factors, and an element's *direction* is its
  // gradient times the least of `limit` and its two factors' product.

  double squared_norm_of_direction(T limit) const;

  /// param = keep * param - rate * direction
  void move(T* param, T limit, T keep, T rate) const;
};

extern template struct Factored<float>;
extern template struct Factored<double>;

}  // namespace costep::kernels
