#pragma once

// How spans are divided among launches, blocks and threads.
//
// A *kernel* is a value with `operator()(block)`, where `block.index()` numbers
// the block, `block.threads(f)` runs `f(thread)` for each of its kThreads
// threads and waits for them all, `block.shared()` has a double for each, and
// `block.words()` has kWords integers that they share.
// A GPU runs the threads side by side, and a test runs them in a loop.

#include <array>
#include <cstdint>
#include <span>

#include "costep/detail/kernels/span.h"

#ifdef __CUDACC__
#define COSTEP_DEVICE __device__ __forceinline__
#define COSTEP_UNROLL(count) _Pragma(COSTEP_WORDS(unroll count))
#define COSTEP_WORDS(words) #words
#else
#define COSTEP_DEVICE inline
#define COSTEP_UNROLL(count)
#endif

namespace costep::kernels::gpu {

inline constexpr int kThreads = 256;
inline constexpr int kWords = 5 * kThreads;

/// The elements that one instruction loads or stores.
template <class S, int kCount>
struct alignas(sizeof(S) * kCount) Pack {
  std::array<S, kCount> lanes;
};

/// How many elements stored as S fill the widest access, of 16 bytes.
template <class S>
inline constexpr int kWidth = 16 / sizeof(S);

/// The pack that starts at element `at`.
template <class S, int kCount>
COSTEP_DEVICE Pack<S, kCount>& pack_at(void* start, std::int64_t at) {
  return *reinterpret_cast<Pack<S, kCount>*>(static_cast<S*>(start) + at);
}

template <class S, int kCount>
COSTEP_DEVICE bool is_aligned(const void* start) {
  return reinterpret_cast<std::uintptr_t>(start) % sizeof(Pack<S, kCount>) == 0;
}

/// A span, as a kernel needs it.
struct Task {
  std::int64_t size;
  void* param;
  void* grad;
  std::array<void*, kMaxSlots> slots;
  void* master;
  std::uint32_t position;
  std::uint32_t key;
};

/// The elements of one task that one block works on.
struct Chunk {
  const Task& task;
  std::int64_t begin;
  int size;

  /// Calls `whole(at)` for each pack of kCount elements that is `thread`'s, and
  /// `single(at)` for each element that is in no pack. Neighbouring threads
  /// take neighbouring memory.
  template <int kCount, int kUnroll>
  COSTEP_DEVICE void visit(int thread, bool aligned, const auto& whole,
                           const auto& single) const {
    const int packed = aligned ? size / kCount * kCount : 0;
    COSTEP_UNROLL(kUnroll)
    for (int at = thread * kCount; at < packed; at += kThreads * kCount) {
      whole(begin + at);
    }
    COSTEP_UNROLL(1)
    for (int at = packed + thread; at < size; at += kThreads) {
      single(begin + at);
    }
  }
};

/// The tasks of one launch. They travel as the kernel's argument, which may
/// take 32 KiB, so a step allocates and copies nothing for them.
struct Table {
  static constexpr int kCapacity = 256;

  int chunk_size = 0;  ///< a multiple of any pack
  int count = 0;
  int blocks = 0;  ///< no GPU has the memory to overflow this
  std::array<int, kCapacity> first_blocks{};
  std::array<Task, kCapacity> tasks{};

  COSTEP_DEVICE Chunk chunk_of(int block) const {
    int low = 0;
    for (int high = count; high - low > 1;) {
      const int middle = (low + high) / 2;
      if (first_blocks[middle] <= block) {
        low = middle;
      } else {
        high = middle;
      }
    }
    const Task& task = tasks[low];
    const auto begin = std::int64_t{block - first_blocks[low]} * chunk_size;
    const std::int64_t rest = task.size - begin;
    return {task, begin,
            rest < chunk_size ? static_cast<int>(rest) : chunk_size};
  }
};

constexpr std::int64_t blocks_for(const Span& span, int chunk_size) {
  return (span.size + chunk_size - 1) / chunk_size;
}

/// Fills `table` with the spans that `wanted`, and calls `launch` whenever it
/// is full and at the end.
void for_each_table(Table& table, std::span<const Span> spans,
                    const auto& wanted, const auto& launch) {
  const auto flush = [&] {
    if (table.count > 0) {
      launch();
    }
    table.count = table.blocks = 0;
  };
  for (const Span& span : spans) {
    if (span.size == 0 || !wanted(span)) {
      continue;
    }
    table.first_blocks[table.count] = table.blocks;
    table.tasks[table.count] = {
        span.size,  span.param,  const_cast<void*>(span.grad),
        span.slots, span.master, span.position,
        span.key};
    table.blocks += static_cast<int>(blocks_for(span, table.chunk_size));
    if (++table.count == Table::kCapacity) {
      flush();
    }
  }
  flush();
}

}  // namespace costep::kernels::gpu
