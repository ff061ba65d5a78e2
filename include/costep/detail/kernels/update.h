#pragma once

#include <cmath>
#include <limits>
#include <span>
#include <tuple>

#include "costep/detail/kernels/targets.h"

namespace costep::kernels {

/// Applies `rule` to spans of one format on the calling thread, with each
/// gradient multiplied by `scale`.
template <class Rule>
void update(const Rule& rule, Isa isa, Format format, double scale,
            std::span<const Span> spans) {
  constexpr std::size_t kSlots = std::tuple_size_v<decltype(rule.slots())>;
  static_assert(kSlots <= kMaxSlots, "the rule has more than kMaxSlots slots");
#if defined(__clang__) && !defined(COSTEP_NO_CONTRACTION)
  isa = std::min(isa, Isa::kAvx2);  // see targets.h
#endif
  if (std::isnan(scale)) {
    scale = std::numeric_limits<double>::quiet_NaN();  // see Lanes::kEvenOdd
  }
  with_types(format, [&]<class P, class S>(P, S) {
    using T = Compute<P>;
    for (std::size_t next = 0; next < spans.size();) {
      // Neighbours are nearly always at the same step, and share the constants.
      const Progress now = spans[next].progress;
      const typename Rule::template Update<T> constants(rule, now);
      with_target(isa, [&](auto target) {
        for (; next < spans.size() && spans[next].progress == now; ++next) {
          update_span<P, S, kSlots>(
              target, constants, spans[next],
              next + 1 < spans.size() ? &spans[next + 1] : nullptr,
              static_cast<T>(scale));
        }
      });
    }
  });
}

}  // namespace costep::kernels
