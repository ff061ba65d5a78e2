// The loop that applies a rule. targets.h includes this once per instruction
// set. P is the type of parameters and gradients, S that of the state.

/// A processor with AVX-512 keeps more loads in flight, and gains by it.
inline constexpr std::ptrdiff_t kAheadBytes =
    (kBytes < 64 ? 1 : 4) * kPrefetchBytes;

/// Reads like load(), and asks for the memory `ahead` bytes further on.
template <Lanes kOrder, class T>
COSTEP_TARGET VecFor<T> load_ahead(const T* from, std::int64_t count,
                                   std::ptrdiff_t ahead) {
  __builtin_prefetch(displace(from, ahead));
  return load<kOrder>(from, count);
}

/// Asks for the vector at element `at` of `array`.
template <class T>
COSTEP_TARGET __attribute__((always_inline)) inline void prefetch_vector(
    const void* array, std::int64_t at) {
  constexpr std::int64_t kSize = sizeof(T);
  for (std::int64_t byte = 0; byte < VecFor<T>::kLanes * kSize; byte += 64) {
    __builtin_prefetch(displace(array, at * kSize + byte));
  }
}

/// Updates `count` elements, at most one vector, from element `at` on.
template <class P, class S, std::size_t kSlots, class Update>
COSTEP_TARGET void update_vector(const Update& update, const Span& span,
                                 Compute<P> scale, std::int64_t at,
                                 std::int64_t count,
                                 std::ptrdiff_t ahead = kAheadBytes) {
  using V = VecFor<P>;
  constexpr bool kMaster = !std::is_same_v<P, S>;
  constexpr Lanes kOrder =
      std::is_same_v<S, c10::BFloat16> ? Lanes::kEvenOdd : Lanes::kInOrder;
  P* param_at = static_cast<P*>(span.param) + at;
  const P* grad_at = static_cast<const P*>(span.grad) + at;

  const V grad = load_ahead<kOrder>(grad_at, count, ahead);
  V param = load_ahead<kOrder>(param_at, count, ahead);
  if constexpr (kMaster) {
    // A parameter that was assigned since the last step no longer rounds from
    // its master copy, and wins over it.
    const V master = load_ahead<kOrder>(span.master + at, count, ahead);
    std::array<P, V::kLanes> rounded;
    store(rounded.data(), master, V::kLanes);
    param = where(load(rounded.data(), V::kLanes) == param, master, param);
  }
  std::array<V, kSlots> state;
#pragma GCC unroll 4
  for (std::size_t k = 0; k < kSlots; ++k) {
    if (span.slots[k] != nullptr) {
      state[k] =
          load_ahead<kOrder>(static_cast<S*>(span.slots[k]) + at, count, ahead);
    }
  }

  update(param, scale * grad, state.data());

#pragma GCC unroll 4
  for (std::size_t k = 0; k < kSlots; ++k) {
    if (span.slots[k] != nullptr) {
      store<kOrder>(static_cast<S*>(span.slots[k]) + at, state[k], count);
    }
  }
  if constexpr (kMaster) {
    store(span.master + at, param, count);
  }
  store<kOrder>(param_at, param, count);
}

/// Updates a span, and asks for the start of `next`, which may be null. The
/// arguments are copies, so that the compiler knows that no store changes them.
template <class P, class S, std::size_t kSlots, class Update>
COSTEP_TARGET COSTEP_UNCONTRACTED __attribute__((flatten)) void update_span(
    Target /*target*/, const Update update, const Span span, const Span* next,
    const Compute<P> scale) {
  constexpr std::int64_t kLanes = VecFor<P>::kLanes;
  std::int64_t at = 0;

  // Without state there are two streams of memory, too few to fill its queues,
  // so the span's parts advance together. Their length is an odd number of
  // vectors, which keeps them in different sets of the cache. With AVX-512 that
  // halves the speed.
  if constexpr (kSlots <= 1 && kBytes < 64) {
    constexpr std::int64_t kParts = 4;
    constexpr std::int64_t kLong = 16384;
    if (span.slots[0] == nullptr && span.size >= kLong) {
      const std::int64_t length =
          ((span.size / (kParts * kLanes) - 1) | 1) * kLanes;
      for (; at < length; at += kLanes) {
        for (std::int64_t part = 0; part < kParts; ++part) {
          update_vector<P, S, kSlots>(update, span, scale, at + part * length,
                                      kLanes);
        }
      }
      at = kParts * length;
    }
  }

  // From `turn` on, what lies ahead is the next span.
  constexpr std::int64_t kAhead = kAheadBytes / sizeof(P);
  const std::int64_t turn = next != nullptr
                                ? std::max<std::int64_t>(span.size - kAhead, 0)
                                : span.size;
  for (; at + kLanes <= span.size; at += kLanes) {
    std::ptrdiff_t ahead = kAheadBytes;
    if (at >= turn) [[unlikely]] {
      ahead = 0;
      prefetch_vector<P>(next->grad, at - turn);
      prefetch_vector<P>(next->param, at - turn);
#pragma GCC unroll 4
      for (std::size_t k = 0; k < kSlots; ++k) {
        if (span.slots[k] != nullptr) {
          prefetch_vector<S>(next->slots[k], at - turn);
        }
      }
    }
    update_vector<P, S, kSlots>(update, span, scale, at, kLanes, ahead);
  }
  if (at < span.size) {
    update_vector<P, S, kSlots>(update, span, scale, at,
                                (span.size - at) % kLanes);
  }
}
