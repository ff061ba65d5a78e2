#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <type_traits>

#include "costep/detail/kernels/span.h"

namespace costep::kernels {

/// The precision of arithmetic on values stored as S.
template <class S>
using Compute = std::conditional_t<std::is_same_v<S, double>, double, float>;

/// Calls `loop` with a value of the parameter type and one of the state type.
template <class Loop>
auto with_types(Format format, const Loop& loop) {
  switch (format) {
    case Format::kFloat:
      return loop(float{}, float{});
    case Format::kDouble:
      return loop(double{}, double{});
    case Format::kBFloat16:
      return loop(c10::BFloat16{}, c10::BFloat16{});
    case Format::kHalf:
      return loop(c10::Half{}, c10::Half{});
    case Format::kBFloat16Master:
      return loop(c10::BFloat16{}, float{});
    default:
      return loop(c10::Half{}, float{});
  }
}

}  // namespace costep::kernels
