// The SIMD number type, with loads and stores for every storage type.
// targets.h includes this once per instruction set, inside its namespace.

/// kBytes bytes of T, which is float or double.
template <class T>
struct Vec {
  using Raw = std::conditional_t<std::is_same_v<T, float>, Floats, Doubles>;
  using Bits = decltype(Raw{} < Raw{});
  static constexpr std::int64_t kLanes = kBytes / sizeof(T);

  // A rule is compiled without this instruction set, and would pass a trivial
  // wrapper in other registers than these functions expect. The user-provided
  // copy constructors make both sides pass it in memory. That matters only in
  // unoptimized builds: otherwise the loop inlines everything.
  // NOLINTBEGIN(modernize-use-equals-default, *-explicit-*)
  struct Mask {
    Bits bits;
    COSTEP_TARGET explicit Mask(const Bits& value) : bits(value) {}
    COSTEP_TARGET Mask(const Mask& other) : bits(other.bits) {}
  };

  Raw raw;

  COSTEP_TARGET Vec(T value = 0) : raw(value - Raw{}) {}
  COSTEP_TARGET explicit Vec(const Raw& value) : raw(value) {}
  COSTEP_TARGET Vec(const Vec& other) : raw(other.raw) {}
  // NOLINTEND(modernize-use-equals-default, *-explicit-*)

  // NOLINTNEXTLINE(modernize-use-equals-default, *-self-assignment)
  COSTEP_TARGET Vec& operator=(const Vec& other) {
    raw = other.raw;
    return *this;
  }

  COSTEP_TARGET friend Vec operator+(const Vec& a, const Vec& b) {
    return Vec(a.raw + b.raw);
  }
  COSTEP_TARGET friend Vec operator-(const Vec& a, const Vec& b) {
    return Vec(a.raw - b.raw);
  }
  COSTEP_TARGET friend Vec operator*(const Vec& a, const Vec& b) {
    return Vec(a.raw * b.raw);
  }
  COSTEP_TARGET friend Vec operator/(const Vec& a, const Vec& b) {
    return Vec(a.raw / b.raw);
  }
  COSTEP_TARGET friend Vec operator-(const Vec& a) { return Vec(-a.raw); }
  COSTEP_TARGET friend Mask operator<(const Vec& a, const Vec& b) {
    return Mask(a.raw < b.raw);
  }
  COSTEP_TARGET friend Mask operator>(const Vec& a, const Vec& b) {
    return Mask(a.raw > b.raw);
  }
  COSTEP_TARGET friend Mask operator==(const Vec& a, const Vec& b) {
    return Mask(a.raw == b.raw);
  }
  COSTEP_TARGET friend Vec where(const Mask& mask, const Vec& a, const Vec& b) {
    return Vec(mask.bits ? a.raw : b.raw);
  }
  COSTEP_TARGET friend Vec sqrt(const Vec& a) { return Vec(root(a.raw)); }
  COSTEP_TARGET friend Vec abs(const Vec& a) {
    return Vec(reinterpret_cast<Raw>(reinterpret_cast<Bits>(a.raw) &
                                     ~reinterpret_cast<Bits>(-Raw{})));
  }

  // Like torch.maximum and torch.minimum, these pass on a NaN from either side.
  COSTEP_TARGET friend Vec max(const Vec& a, const Vec& b) {
    return Vec(a.raw != a.raw ? a.raw : (a.raw > b.raw ? a.raw : b.raw));
  }
  COSTEP_TARGET friend Vec min(const Vec& a, const Vec& b) {
    return Vec(a.raw != a.raw ? a.raw : (a.raw < b.raw ? a.raw : b.raw));
  }
};

/// The vector that computes on values stored as S.
template <class S>
using VecFor = Vec<Compute<S>>;

/// Reads `count` elements, at most one vector; further lanes are zero.
template <class S>
COSTEP_TARGET VecFor<S> load(const S* from, std::int64_t count) {
  using V = VecFor<S>;
  std::array<S, V::kLanes> padded;
  if (count < V::kLanes) {
    padded = {};
    std::memcpy(padded.data(), from, count * sizeof(S));
    from = padded.data();
  }
  if constexpr (std::is_same_v<S, c10::BFloat16>) {
    return V(reinterpret_cast<Floats>(load_shorts(from) << 16));
  } else if constexpr (std::is_same_v<S, c10::Half>) {
    return V(load_halves(from));
  } else {
    typename V::Raw raw;
    std::memcpy(&raw, from, sizeof raw);
    return V(raw);
  }
}

/// Writes the first `count` lanes, rounded to the nearest S, ties to even.
template <class S>
COSTEP_TARGET void store(S* to, const VecFor<S>& value, std::int64_t count) {
  using V = VecFor<S>;
  std::array<S, V::kLanes> padded;
  S* whole = count < V::kLanes ? padded.data() : to;
  const typename V::Raw raw = value.raw;
  if constexpr (std::is_same_v<S, c10::BFloat16>) {
    const auto bits = reinterpret_cast<Words>(raw);
    const Words rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    store_shorts(whole, raw != raw ? Words{} + 0x7fc0 : rounded);
  } else if constexpr (std::is_same_v<S, c10::Half>) {
    store_halves(whole, raw);
  } else {
    std::memcpy(whole, &raw, sizeof raw);
  }
  if (count < V::kLanes) {
    std::memcpy(to, whole, count * sizeof(S));
  }
}

/// The sum of the copies at `from`, in their order.
template <class S>
COSTEP_TARGET VecFor<S> load_sum(const S* from, Copies copies,
                                 std::int64_t count) {
  VecFor<S> sum = load(displace(from, copies[0]), count);
  for (std::size_t k = 1; k < copies.size(); ++k) {
    sum = sum + load(displace(from, copies[k]), count);
  }
  return sum;
}
