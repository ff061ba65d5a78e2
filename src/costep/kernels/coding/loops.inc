// The loops of cpu.cpp, which includes this once per instruction set.

using Signed [[gnu::vector_size(kBytes)]] = std::int32_t;
inline constexpr int kWords = kBytes / 4;

COSTEP_TARGET inline Words bits_of(const Floats& x) {
  return reinterpret_cast<Words>(x);
}
COSTEP_TARGET inline Floats from_bits(const Words& x) {
  return reinterpret_cast<Floats>(x);
}
COSTEP_TARGET inline Floats to_real(const Words& x) {
  return __builtin_convertvector(reinterpret_cast<Signed>(x), Floats);
}
COSTEP_TARGET inline Words to_whole(const Floats& x) {
  return reinterpret_cast<Words>(__builtin_convertvector(x, Signed));
}
COSTEP_TARGET inline Words constant(std::uint32_t x) { return Words{} + x; }
COSTEP_TARGET inline Words below(const Words& a, const Words& b) {
  return reinterpret_cast<Words>(reinterpret_cast<Signed>(a) <
                                 reinterpret_cast<Signed>(b));
}
COSTEP_TARGET inline Words least(const Words& a, const Words& b) {
  const auto x = reinterpret_cast<Signed>(a);
  const auto y = reinterpret_cast<Signed>(b);
  return reinterpret_cast<Words>(x < y ? x : y);
}
COSTEP_TARGET inline Words most(const Words& a, const Words& b) {
  const auto x = reinterpret_cast<Signed>(a);
  const auto y = reinterpret_cast<Signed>(b);
  return reinterpret_cast<Words>(x > y ? x : y);
}

#include "costep/kernels/coding/arithmetic.inc"

COSTEP_TARGET inline Floats floats_at(const float* from) {
  Floats values;
  std::memcpy(&values, from, kBytes);
  return values;
}

/// The noise of one vector after another.
struct Noise {
  Words seed;

  COSTEP_TARGET explicit Noise(Dither dither) {
    static constexpr std::array<std::uint32_t, 16> kLanes{
        0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    std::memcpy(&seed, kLanes.data(), kBytes);
    seed = (seed + dither.position) * kSeedStep + dither.key;
  }

  COSTEP_TARGET Words next() {
    const Words noise = noise_of(seed);
    seed += std::uint32_t{kWords} * kSeedStep;
    return noise;
  }
};

template <bool kSigned>
COSTEP_TARGET void decode_block(const std::byte* from, float* to) {
  std::uint32_t scale = 0;
  std::memcpy(&scale, from, kScaleBytes);
#pragma GCC unroll 4
  for (int at = 0; at < kBlock; at += kWords) {
    store_register(to + at,
                   Code<kSigned>::decode(load_bytes(from + kScaleBytes + at),
                                         constant(scale)));
  }
}

template <bool kSigned, bool kStochastic, bool kFinite = true>
COSTEP_TARGET void encode_block(const float* from, std::byte* to,
                                Dither dither) {
  Words sizes{};
#pragma GCC unroll 8
  for (int at = 0; at < kBlock; at += kWords) {
    const Floats values = floats_at(from + at);
    sizes = most(sizes, kFinite ? size_of(values) : finite_size_of(values));
  }
  std::uint32_t scale = 0;
  for (int lane = 0; lane < kWords; ++lane) {
    scale = std::max<std::uint32_t>(scale, sizes[lane]);
  }
  if constexpr (kFinite) {
    if (scale >= kInfinity) [[unlikely]] {
      encode_block<kSigned, kStochastic, false>(from, to, dither);
      return;
    }
  }
  scale = Code<kSigned>::scale_for(constant(scale))[0];
  std::memcpy(to, &scale, kScaleBytes);
  Noise noise(dither);
  for (int at = 0; at < kBlock; at += 4 * kWords) {
    Words codes[4];  // NOLINT(*-avoid-c-arrays): std::array drops the attribute
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      codes[i] = Code<kSigned>::template encode<kFinite>(
          floats_at(from + at + i * kWords), constant(scale),
          kStochastic ? noise.next() : constant(kHalfway));
    }
    store_bytes(to + kScaleBytes + at, codes);
  }
}

template <class S>
COSTEP_TARGET void widen_halves(const std::byte* from, float* to) {
  constexpr std::int64_t kLanes = Vec<float>::kLanes;
  for (std::int64_t at = 0; at < kBlock; at += kLanes) {
    store(to + at, load(reinterpret_cast<const S*>(from) + at, kLanes), kLanes);
  }
}

template <class S, bool kStochastic>
COSTEP_TARGET void narrow_halves(const float* from, std::byte* to,
                                 Dither dither) {
  Noise noise(dither);
#pragma GCC unroll 4
  for (int at = 0; at < kBlock; at += kWords) {
    const Floats values = floats_at(from + at);
    S* const place = reinterpret_cast<S*>(to) + at;
    if constexpr (!kStochastic) {
      store_register(place, values);
    } else if constexpr (std::is_same_v<S, c10::Half>) {
      store_register(place, dither_half(values, noise.next()));
    } else {
      store_shorts(place, bits_of(dither_bfloat16(values, noise.next())) >> 16);
    }
  }
}

COSTEP_TARGET __attribute__((flatten)) inline void widen_block(
    Target /*target*/, Storage storage, const std::byte* from, float* to) {
  switch (storage) {
    case Storage::kBFloat16:
      return widen_halves<c10::BFloat16>(from, to);
    case Storage::kHalf:
      return widen_halves<c10::Half>(from, to);
    case Storage::kSigned:
      return decode_block<true>(from, to);
    default:
      return decode_block<false>(from, to);
  }
}

template <bool kStochastic>
COSTEP_TARGET __attribute__((flatten)) void narrow_block(Target /*target*/,
                                                         Storage storage,
                                                         const float* from,
                                                         std::byte* to,
                                                         Dither dither) {
  switch (storage) {
    case Storage::kBFloat16:
      return narrow_halves<c10::BFloat16, kStochastic>(from, to, dither);
    case Storage::kHalf:
      return narrow_halves<c10::Half, kStochastic>(from, to, dither);
    case Storage::kSigned:
      return encode_block<true, kStochastic>(from, to, dither);
    default:
      return encode_block<false, kStochastic>(from, to, dither);
  }
}

#undef COSTEP_TARGET
