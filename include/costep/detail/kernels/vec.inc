// The SIMD number type, with loads and stores for every storage type.
// targets.h includes this once per instruction set, inside its namespace.

/// Two registers of T, which is float or double. Against one, that halves the
/// branches of a loop and overlaps two chains of square roots and divisions.
template <class T>
struct Vec {
  using Raw = std::conditional_t<std::is_same_v<T, float>, Floats, Doubles>;
  using Bits = decltype(Raw{} < Raw{});
  static constexpr std::int64_t kHalf = kBytes / sizeof(T);
  static constexpr std::int64_t kLanes = 2 * kHalf;

  // A rule is compiled without this instruction set, and would pass a trivial
  // wrapper in other registers than these functions expect. The user-provided
  // copy constructors make both sides pass it in memory. That matters only in
  // unoptimized builds: otherwise the loop inlines everything.
  // NOLINTBEGIN(modernize-use-equals-default, *-explicit-*)
  struct Mask {
    Bits low, high;
    COSTEP_TARGET Mask(const Bits& first, const Bits& second)
        : low(first), high(second) {}
    COSTEP_TARGET Mask(const Mask& other) : low(other.low), high(other.high) {}
  };

  Raw low, high;

  COSTEP_TARGET Vec(T value = 0) : low(value - Raw{}), high(low) {}
  COSTEP_TARGET Vec(const Raw& first, const Raw& second)
      : low(first), high(second) {}
  COSTEP_TARGET Vec(const Vec& other) : low(other.low), high(other.high) {}
  // NOLINTEND(modernize-use-equals-default, *-explicit-*)

  // NOLINTNEXTLINE(modernize-use-equals-default, *-self-assignment)
  COSTEP_TARGET Vec& operator=(const Vec& other) {
    low = other.low;
    high = other.high;
    return *this;
  }

  COSTEP_TARGET T operator[](std::int64_t lane) const {
    return lane < kHalf ? low[lane] : high[lane - kHalf];
  }

  COSTEP_TARGET friend Vec operator+(const Vec& a, const Vec& b) {
    return {a.low + b.low, a.high + b.high};
  }
  COSTEP_TARGET friend Vec operator-(const Vec& a, const Vec& b) {
    return {a.low - b.low, a.high - b.high};
  }
  COSTEP_TARGET friend Vec operator*(const Vec& a, const Vec& b) {
    return {a.low * b.low, a.high * b.high};
  }
  COSTEP_TARGET friend Vec operator/(const Vec& a, const Vec& b) {
    return {a.low / b.low, a.high / b.high};
  }
  COSTEP_TARGET friend Vec operator-(const Vec& a) { return {-a.low, -a.high}; }
  COSTEP_TARGET friend Mask operator<(const Vec& a, const Vec& b) {
    return {a.low < b.low, a.high < b.high};
  }
  COSTEP_TARGET friend Mask operator>(const Vec& a, const Vec& b) {
    return b < a;
  }
  COSTEP_TARGET friend Mask operator==(const Vec& a, const Vec& b) {
    return {a.low == b.low, a.high == b.high};
  }
  COSTEP_TARGET friend Vec where(const Mask& mask, const Vec& a, const Vec& b) {
    return {mask.low ? a.low : b.low, mask.high ? a.high : b.high};
  }
  COSTEP_TARGET friend Vec sqrt(const Vec& a) {
    return {root(a.low), root(a.high)};
  }
  COSTEP_TARGET friend Vec abs(const Vec& a) {
    const Bits keep = ~reinterpret_cast<Bits>(-Raw{});
    return {reinterpret_cast<Raw>(reinterpret_cast<Bits>(a.low) & keep),
            reinterpret_cast<Raw>(reinterpret_cast<Bits>(a.high) & keep)};
  }

  // Like torch.maximum and torch.minimum, these pass on a NaN from either side:
  // only a NaN differs from itself.
  // NOLINTBEGIN(misc-redundant-expression)
  COSTEP_TARGET friend Vec max(const Vec& a, const Vec& b) {
    return where(a == a, where(a > b, a, b), a);
  }
  COSTEP_TARGET friend Vec min(const Vec& a, const Vec& b) {
    return where(a == a, where(a < b, a, b), a);
  }
  // NOLINTEND(misc-redundant-expression)
};

/// The vector that computes on values stored as S.
template <class S>
using VecFor = Vec<Compute<S>>;

/// Which elements the two registers of a Vec hold.
enum class Lanes : std::uint8_t {
  kInOrder,
  /// The even and the odd ones, so that bfloat16 needs no shuffle. Stores also
  /// assume that any NaN has an empty lower half, as one from bfloat16 does.
  kEvenOdd,
};

/// `x` with its upper halves rounded to the nearest bfloat16, ties to even.
COSTEP_TARGET inline Words round_upper(const Floats& x) {
  const auto bits = reinterpret_cast<Words>(x);
  return bits + 0x7fff + ((bits >> 16) & 1);
}

/// The even and the odd elements as bfloat16. An instruction set may have a
/// faster overload.
template <class Register>
COSTEP_TARGET Words round_even_odd(const Register& even, const Register& odd) {
  return (round_upper(even) >> 16) | (round_upper(odd) & 0xffff0000);
}

/// Reads `count` elements, at most one vector; further lanes are zero.
template <Lanes kOrder = Lanes::kInOrder, class S>
COSTEP_TARGET VecFor<S> load(const S* from, std::int64_t count) {
  using V = VecFor<S>;
  std::array<S, V::kLanes> padded;
  if (count < V::kLanes) {
    padded = {};
    std::memcpy(padded.data(), from, count * sizeof(S));
    from = padded.data();
  }
  if constexpr (kOrder == Lanes::kEvenOdd) {
    Words words;
    std::memcpy(&words, from, kBytes);
    return {reinterpret_cast<Floats>(words << 16),
            reinterpret_cast<Floats>(words & 0xffff0000)};
  } else if constexpr (std::is_same_v<S, c10::BFloat16>) {
    return {reinterpret_cast<Floats>(load_shorts(from) << 16),
            reinterpret_cast<Floats>(load_shorts(from + V::kHalf) << 16)};
  } else if constexpr (std::is_same_v<S, c10::Half>) {
    return {load_halves(from), load_halves(from + V::kHalf)};
  } else {
    typename V::Raw low;
    typename V::Raw high;
    std::memcpy(&low, from, kBytes);
    std::memcpy(&high, from + V::kHalf, kBytes);
    return {low, high};
  }
}

/// Writes one register, rounded to the nearest S, ties to even.
template <class S>
COSTEP_TARGET void store_register(S* to, const typename VecFor<S>::Raw raw) {
  if constexpr (std::is_same_v<S, c10::BFloat16>) {
    // NOLINTNEXTLINE(misc-redundant-expression): finds NaNs
    store_shorts(to, raw != raw ? Words{} + 0x7fc0 : round_upper(raw) >> 16);
  } else if constexpr (std::is_same_v<S, c10::Half>) {
    store_halves(to, raw);
  } else {
    std::memcpy(to, &raw, kBytes);
  }
}

/// Writes `count` elements, at most one vector.
template <Lanes kOrder = Lanes::kInOrder, class S>
COSTEP_TARGET void store(S* to, const VecFor<S>& value, std::int64_t count) {
  using V = VecFor<S>;
  std::array<S, V::kLanes> padded;
  S* whole = count < V::kLanes ? padded.data() : to;
  if constexpr (kOrder == Lanes::kEvenOdd) {
    const Words words = round_even_odd(value.low, value.high);
    std::memcpy(static_cast<void*>(whole), &words, kBytes);
  } else {
    store_register(whole, value.low);
    store_register(whole + V::kHalf, value.high);
  }
  if (count < V::kLanes) {
    std::memcpy(to, whole, count * sizeof(S));
  }
}
