// The loops that add buffers. targets.h includes this once per instruction set.

/// Sums `count` elements, at most kWays vectors, from element `at` on. With
/// kBounded, the result is kept within the range of the sources' values.
template <class S, std::int64_t kWays, bool kBounded>
COSTEP_TARGET void sum_vectors(Copies sources, Copies targets,
                               Compute<S> divisor, std::int64_t at,
                               std::int64_t count) {
  using V = VecFor<S>;
  std::array<V, kWays> sums;
  [[maybe_unused]] std::array<V, kWays> least;
  [[maybe_unused]] std::array<V, kWays> most;
  const auto element = [at](std::ptrdiff_t address) {
    return displace<S>(nullptr, address) + at;
  };
  for (std::size_t k = 0; k < sources.size(); ++k) {
    const S* from = element(sources[k]);
#pragma GCC unroll 4
    for (std::int64_t way = 0; way < kWays; ++way) {
      const V value = load(from + way * V::kLanes, count);
      sums[way] = k == 0 ? value : sums[way] + value;
      if constexpr (kBounded) {
        least[way] =
            k == 0 ? value : where(value < least[way], value, least[way]);
        most[way] = k == 0 ? value : where(value > most[way], value, most[way]);
      }
    }
  }
  if (divisor != 1) {
#pragma GCC unroll 4
    for (V& value : sums) {
      value = value / divisor;
    }
  }
  for (std::int64_t way = 0; kBounded && way < kWays; ++way) {
    sums[way] = min(max(sums[way], least[way]), most[way]);
  }
  for (const std::ptrdiff_t target : targets) {
    S* to = element(target);
#pragma GCC unroll 4
    for (std::int64_t way = 0; way < kWays; ++way) {
      store(to + way * V::kLanes, sums[way], count);
    }
  }
}

/// Writes the sum of the buffers at the addresses `sources`, over `divisor`, to
/// those at `targets`.
template <class S, bool kBounded>
COSTEP_TARGET __attribute__((flatten)) void sum(Target /*target*/,
                                                Copies sources, Copies targets,
                                                Compute<S> divisor,
                                                std::int64_t size) {
  constexpr std::int64_t kLanes = VecFor<S>::kLanes;
  std::int64_t at = 0;
  for (; at + 2 * kLanes <= size; at += 2 * kLanes) {
    sum_vectors<S, 2, kBounded>(sources, targets, divisor, at, kLanes);
  }
  for (; at < size; at += kLanes) {
    sum_vectors<S, 1, kBounded>(sources, targets, divisor, at, size - at);
  }
}

/// The squared norm of `scale` times `from`. Partial sums are 128 bytes wide on
/// every instruction set, so all give the same bits.
template <class S>
COSTEP_TARGET __attribute__((flatten)) double squared_norm(Target /*target*/,
                                                           const S* from,
                                                           Compute<S> scale,
                                                           std::int64_t size) {
  using V = VecFor<S>;
  constexpr std::int64_t kWays = 64 / kBytes;
  // It bounds the rounding error of a partial sum.
  constexpr std::int64_t kBlock = 2048;
  double total = 0;
  for (std::int64_t at = 0; at < size;) {
    std::array<V, kWays> partial;
    for (const std::int64_t end = std::min(size, at + kBlock); at < end;) {
#pragma GCC unroll 4
      for (std::int64_t way = 0; way < kWays; ++way, at += V::kLanes) {
        if (at < end) {
          const V value = scale * load(from + at, end - at);
          partial[way] = partial[way] + value * value;
        }
      }
    }
    for (const V& sums : partial) {
      for (std::int64_t lane = 0; lane < V::kLanes; ++lane) {
        total += sums[lane];
      }
    }
  }
  return total;
}
