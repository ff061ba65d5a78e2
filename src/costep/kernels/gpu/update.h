#pragma once

// The kernel that applies a rule. P is the type of parameters and gradients, S
// that of the state.

#include <algorithm>
#include <tuple>
#include <vector>

#include "costep/detail/kernels/types.h"
#include "costep/kernels/gpu/coded.h"
#include "costep/kernels/gpu/grid.h"
#include "costep/kernels/gpu/runtime.h"
#include "costep/kernels/scalar.h"

namespace costep::kernels::gpu {

template <class P, class S, int kSlots, class Update>
struct UpdateKernel {
  using T = Compute<P>;
  static constexpr bool kMaster = !std::is_same_v<P, S>;

  /// The state is most of the traffic, so it gets the widest access.
  static constexpr int kLanes = kWidth<S>;
  static constexpr int kChunkSize = 4 * kThreads * kLanes;

  Update update;
  Orders orders;
  Table table{.chunk_size = kChunkSize};

  COSTEP_DEVICE void operator()(const auto& block) const {
    const Verdict verdict =
        orders.on_device != nullptr ? *orders.on_device : orders.verdict;
    if (verdict.skipped) {
      return;
    }
    const auto scale = static_cast<T>(orders.scaling.factor(verdict));
    const Chunk chunk = table.chunk_of(block.index());
    block.threads([&](int thread) {
      chunk.visit<kLanes, 1>(
          thread, fits_packs(chunk.task),
          [&](std::int64_t at) { apply<kLanes>(chunk.task, at, scale); },
          [&](std::int64_t at) { apply<1>(chunk.task, at, scale); });
    });
  }

  static COSTEP_DEVICE bool fits_packs(const Task& task) {
    bool fits = is_aligned<P, kLanes>(task.param) &&
                is_aligned<P, kLanes>(task.grad) &&
                is_aligned<S, kLanes>(task.master);
    COSTEP_UNROLL(kMaxSlots)
    for (int k = 0; k < kSlots; ++k) {
      fits = fits && is_aligned<S, kLanes>(task.slots[k]);
    }
    return fits;
  }

  /// Updates kCount elements from `at` on. All loads come first, so that they
  /// are in flight together.
  template <int kCount>
  COSTEP_DEVICE void apply(const Task& task, std::int64_t at, T scale) const {
    const auto grads = pack_at<P, kCount>(task.grad, at);
    auto params = pack_at<P, kCount>(task.param, at);
    Pack<S, kCount> masters{};
    if constexpr (kMaster) {
      masters = pack_at<S, kCount>(task.master, at);
    }
    std::array<Pack<S, kCount>, kSlots> slots{};
    COSTEP_UNROLL(kMaxSlots)
    for (int k = 0; k < kSlots; ++k) {
      if (task.slots[k] != nullptr) {
        slots[k] = pack_at<S, kCount>(task.slots[k], at);
      }
    }

    COSTEP_UNROLL(kCount)
    for (int lane = 0; lane < kCount; ++lane) {
      Scalar<T> param = T(params.lanes[lane]);
      if constexpr (kMaster) {
        // A parameter that was assigned since the last step no longer rounds
        // from its master copy, and wins over it.
        const T master = masters.lanes[lane];
        param = T(P(master)) == param.value ? master : param.value;
      }
      std::array<Scalar<T>, kSlots> state;
      COSTEP_UNROLL(kMaxSlots)
      for (int k = 0; k < kSlots; ++k) {
        state[k] = T(slots[k].lanes[lane]);
      }
      update(param, Scalar<T>(scale * T(grads.lanes[lane])), state.data());
      COSTEP_UNROLL(kMaxSlots)
      for (int k = 0; k < kSlots; ++k) {
        slots[k].lanes[lane] = state[k].value;
      }
      masters.lanes[lane] = param.value;
      params.lanes[lane] = param.value;
    }

    COSTEP_UNROLL(kMaxSlots)
    for (int k = 0; k < kSlots; ++k) {
      if (task.slots[k] != nullptr) {
        pack_at<S, kCount>(task.slots[k], at) = slots[k];
      }
    }
    if constexpr (kMaster) {
      pack_at<S, kCount>(task.master, at) = masters;
    }
    pack_at<P, kCount>(task.param, at) = params;
  }
};

/// Applies `rule` to spans of one format, with `launch(kernel, blocks)`.
template <class Rule>
void update(const Rule& rule, Format format, const Orders& orders,
            std::span<const Span> spans, const auto& launch) {
  constexpr int kSlots = std::tuple_size_v<decltype(rule.slots())>;
  // Nearly always all spans are at the same step, and share the constants.
  std::vector<Progress> stages;
  for (const Span& span : spans) {
    if (std::ranges::find(stages, span.progress) == stages.end()) {
      stages.push_back(span.progress);
    }
  }
  for (const Progress& now : stages) {
    const auto run = [&](auto kernel) {
      for_each_table(
          kernel.table, spans,
          [&](const Span& span) { return span.progress == now; },
          [&] { launch(kernel, kernel.table.blocks); });
    };
    if (orders.coding) {
      using Update = Rule::template Update<float>;
      run(CodedKernel<kSlots, Update>{Update(rule, now), orders});
      continue;
    }
    with_types(format, [&]<class P, class S>(P, S) {
      using Update = Rule::template Update<Compute<P>>;
      run(UpdateKernel<P, S, kSlots, Update>{Update(rule, now), orders});
    });
  }
}

}  // namespace costep::kernels::gpu
