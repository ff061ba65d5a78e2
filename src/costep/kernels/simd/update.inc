// The loop that applies a rule. targets.h includes this once per instruction
// set. P is the type of parameters and gradients, S that of the state.

/// Updates `count` elements, at most one vector, from element `at` on.
template <class P, class S, std::size_t kSlots, class Update>
COSTEP_TARGET void update_vector(const Update& update, const Span& span,
                                 Compute<P> scale, std::int64_t at,
                                 std::int64_t count) {
  using V = VecFor<P>;
  constexpr bool kMaster = !std::is_same_v<P, S>;
  P* param_at = static_cast<P*>(span.param) + at;

  const V grad = scale * load_sum(static_cast<const P*>(span.grad) + at,
                                  span.grad_copies, count);
  V param = load(param_at, count);
  if constexpr (kMaster) {
    // A parameter that was assigned since the last step no longer rounds from
    // its master copy, and wins over it.
    const V master = load(span.master + at, count);
    std::array<P, V::kLanes> rounded;
    store(rounded.data(), master, V::kLanes);
    param = where(load(rounded.data(), V::kLanes) == param, master, param);
  }
  std::array<V, kSlots> state;
#pragma GCC unroll 4
  for (std::size_t k = 0; k < kSlots; ++k) {
    if (span.slots[k] != nullptr) {
      state[k] = load(static_cast<S*>(span.slots[k]) + at, count);
    }
  }

  update(param, grad, state.data());

#pragma GCC unroll 4
  for (std::size_t k = 0; k < kSlots; ++k) {
    if (span.slots[k] != nullptr) {
      store(static_cast<S*>(span.slots[k]) + at, state[k], count);
    }
  }
  if constexpr (kMaster) {
    store(span.master + at, param, count);
  }
  store(displace(param_at, span.param_copies[0]), param, count);
  for (std::size_t k = 1; k < span.param_copies.size(); ++k) {
    store(displace(param_at, span.param_copies[k]), param, count);
  }
}

/// Updates a span. The arguments are copies, so that the compiler knows that
/// no store changes them.
template <class P, class S, std::size_t kSlots, class Update>
COSTEP_TARGET __attribute__((flatten)) void update_span(
    Target /*target*/, const Update update, const Span span,
    const Compute<P> scale) {
  constexpr std::int64_t kLanes = VecFor<P>::kLanes;
  std::int64_t at = 0;
  for (; at + kLanes <= span.size; at += kLanes) {
    update_vector<P, S, kSlots>(update, span, scale, at, kLanes);
  }
  if (at < span.size) {
    update_vector<P, S, kSlots>(update, span, scale, at,
                                (span.size - at) % kLanes);
  }
}
