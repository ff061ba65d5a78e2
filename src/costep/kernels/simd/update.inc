// The loop that applies a rule. targets.h includes this once per instruction
// set. P is the type of parameters and gradients, S that of the state.

/// Reads like load(), and asks for the memory of a later turn of the loop.
template <Lanes kOrder, class T>
COSTEP_TARGET VecFor<T> load_ahead(const T* from, std::int64_t count) {
  __builtin_prefetch(displace(from, kPrefetchBytes));
  return load<kOrder>(from, count);
}

/// Updates `count` elements, at most one vector, from element `at` on.
/// `first_grad` and `first_param` are the first of the span's copies, which the
/// compiler would otherwise read again after each store.
template <class P, class S, std::size_t kSlots, class Update>
COSTEP_TARGET void update_vector(const Update& update, const Span& span,
                                 std::ptrdiff_t first_grad,
                                 std::ptrdiff_t first_param, Compute<P> scale,
                                 std::int64_t at, std::int64_t count) {
  using V = VecFor<P>;
  constexpr bool kMaster = !std::is_same_v<P, S>;
  constexpr Lanes kOrder =
      std::is_same_v<S, c10::BFloat16> ? Lanes::kEvenOdd : Lanes::kInOrder;
  P* param_at = static_cast<P*>(span.param) + at;
  const P* grad_at = static_cast<const P*>(span.grad) + at;

  V grad = load_ahead<kOrder>(displace(grad_at, first_grad), count);
  if (span.grad_copies.size() > 1) [[unlikely]] {
    for (const std::ptrdiff_t copy : span.grad_copies.subspan(1)) {
      grad = grad + load_ahead<kOrder>(displace(grad_at, copy), count);
    }
  }
  V param = load_ahead<kOrder>(param_at, count);
  if constexpr (kMaster) {
    // A parameter that was assigned since the last step no longer rounds from
    // its master copy, and wins over it.
    const V master = load_ahead<kOrder>(span.master + at, count);
    std::array<P, V::kLanes> rounded;
    store(rounded.data(), master, V::kLanes);
    param = where(load(rounded.data(), V::kLanes) == param, master, param);
  }
  std::array<V, kSlots> state;
#pragma GCC unroll 4
  for (std::size_t k = 0; k < kSlots; ++k) {
    if (span.slots[k] != nullptr) {
      state[k] = load_ahead<kOrder>(static_cast<S*>(span.slots[k]) + at, count);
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
  store<kOrder>(displace(param_at, first_param), param, count);
  if (span.param_copies.size() > 1) [[unlikely]] {
    for (const std::ptrdiff_t copy : span.param_copies.subspan(1)) {
      store<kOrder>(displace(param_at, copy), param, count);
    }
  }
}

/// Updates a span. The arguments are copies, so that the compiler knows that
/// no store changes them.
template <class P, class S, std::size_t kSlots, class Update>
COSTEP_TARGET __attribute__((flatten)) void update_span(
    Target /*target*/, const Update update, const Span span,
    const Compute<P> scale) {
  constexpr std::int64_t kLanes = VecFor<P>::kLanes;
  const std::ptrdiff_t first_grad = span.grad_copies[0];
  const std::ptrdiff_t first_param = span.param_copies[0];
  std::int64_t at = 0;
  for (; at + kLanes <= span.size; at += kLanes) {
    update_vector<P, S, kSlots>(update, span, first_grad, first_param, scale,
                                at, kLanes);
  }
  if (at < span.size) {
    update_vector<P, S, kSlots>(update, span, first_grad, first_param, scale,
                                at, (span.size - at) % kLanes);
  }
}
