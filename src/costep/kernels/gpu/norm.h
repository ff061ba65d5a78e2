#pragma once

// The kernels that measure gradients: one sum a block, then one block that adds
// the sums and judges. Nothing is atomic, so a rerun gives the same bits.

#include "costep/detail/kernels/types.h"
#include "costep/kernels/gpu/grid.h"
#include "costep/kernels/gpu/runtime.h"

namespace costep::kernels::gpu {

/// The sum of `term(thread)` over a block's threads, for each of them.
COSTEP_DEVICE double sum_in_block(const auto& block, const auto& term) {
  double* sums = block.shared();
  block.threads([&](int thread) { sums[thread] = term(thread); });
  for (int half = kThreads / 2; half > 0; half /= 2) {
    block.threads([&](int thread) {
      if (thread < half) {
        sums[thread] += sums[thread + half];
      }
    });
  }
  const double sum = sums[0];
  block.threads([](int) {});  // all have read it before any writes again
  return sum;
}

template <class P>
struct SquaresKernel {
  using T = Compute<P>;

  Terms terms;
  double* sums;
  Table table{.chunk_size = kElementsPerSum};

  COSTEP_DEVICE void operator()(const auto& block) const {
    const auto scale = static_cast<T>(terms.whole_scale());
    const Chunk chunk = table.chunk_of(block.index());
    void* grad = chunk.task.grad;
    const double sum = sum_in_block(block, [&](int thread) {
      T own = 0;
      chunk.visit<kWidth<P>, 4>(
          thread, is_aligned<P, kWidth<P>>(grad),
          [&](std::int64_t at) { own += squares<kWidth<P>>(grad, at, scale); },
          [&](std::int64_t at) { own += squares<1>(grad, at, scale); });
      return own;
    });
    block.threads([&](int thread) {
      if (thread == 0) {
        sums[block.index()] = sum;
      }
    });
  }

  template <int kCount>
  static COSTEP_DEVICE T squares(void* grad, std::int64_t at, T scale) {
    const auto pack = pack_at<P, kCount>(grad, at);
    T sum = 0;
    COSTEP_UNROLL(kCount)
    for (int lane = 0; lane < kCount; ++lane) {
      const T value = scale * T(pack.lanes[lane]);
      sum += value * value;
    }
    return sum;
  }
};

struct JudgeKernel {
  Terms terms;
  Sums sums;
  Verdict* verdict;

  COSTEP_DEVICE void operator()(const auto& block) const {
    const auto total = [&](const double* first, std::int64_t count) {
      return sum_in_block(block, [&](int thread) {
        double own = 0;
        for (std::int64_t i = thread; i < count; i += kThreads) {
          own += first[i];
        }
        return own;
      });
    };
    const SquaredNorms norms{total(sums.first, sums.clipped),
                             total(sums.first + sums.clipped, sums.other)};
    block.threads([&](int thread) {
      if (thread == 0) {
        *verdict = terms.judge(norms);
      }
    });
  }
};

/// See Runtime::sum_squares.
void sum_squares(Format format, const Terms& terms, std::span<const Span> spans,
                 double* sums, const auto& launch) {
  with_types(format, [&]<class P, class S>(P, S) {
    SquaresKernel<P> kernel{terms, sums};
    for_each_table(
        kernel.table, spans, [](const Span&) { return true; },
        [&] {
          launch(kernel, kernel.table.blocks);
          kernel.sums += kernel.table.blocks;
        });
  });
}

}  // namespace costep::kernels::gpu
