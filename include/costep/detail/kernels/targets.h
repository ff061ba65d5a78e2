#pragma once

// One namespace per instruction set. Each defines the few operations that the
// compiler's vector extensions lack, then builds the same loops on them. The
// instruction set is a function attribute and not a compiler flag, so a rule in
// a user's own source file gets every build too.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "costep/detail/kernels/isa.h"
#include "costep/detail/kernels/types.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

// A compiler may contract a * b + c into one instruction, which rounds once. Of
// the sets below only AVX-512 has that instruction, so its bits would differ. A
// user's own rule is compiled with the user's flags, which may allow it. GCC
// can forbid it in a loop and all that is inlined there. Clang cannot, so there
// a rule has AVX-512 loops only if COSTEP_NO_CONTRACTION vouches for the flags.
#ifdef __clang__
#define COSTEP_UNCONTRACTED
#else
#define COSTEP_UNCONTRACTED __attribute__((optimize("fp-contract=off")))
#endif

#define COSTEP_AVX2 __attribute__((target("avx2,f16c")))
#define COSTEP_AVX512 \
  __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl")))

namespace costep::kernels {

/// How far ahead of its loads a loop asks for memory, at least.
inline constexpr std::ptrdiff_t kPrefetchBytes = 512;

namespace portable {
#define COSTEP_TARGET

inline constexpr int kBytes = 16;
using Floats [[gnu::vector_size(kBytes)]] = float;
using Doubles [[gnu::vector_size(kBytes)]] = double;
using Words [[gnu::vector_size(kBytes)]] = std::uint32_t;
using Shorts [[gnu::vector_size(kBytes / 2)]] = std::uint16_t;

inline Floats root(Floats x) {
  return Floats{std::sqrt(x[0]), std::sqrt(x[1]), std::sqrt(x[2]),
                std::sqrt(x[3])};
}
inline Doubles root(Doubles x) {
  return Doubles{std::sqrt(x[0]), std::sqrt(x[1])};
}
inline Words load_shorts(const void* from) {
  Shorts shorts;
  std::memcpy(&shorts, from, sizeof shorts);
  return __builtin_convertvector(shorts, Words);
}
inline void store_shorts(void* to, Words words) {
  const Shorts shorts = __builtin_convertvector(words, Shorts);
  std::memcpy(to, &shorts, sizeof shorts);
}
inline Floats load_halves(const c10::Half* from) {
  return Floats{from[0], from[1], from[2], from[3]};
}
inline void store_halves(c10::Half* to, Floats x) {
  for (int lane = 0; lane < 4; ++lane) {
    to[lane] = x[lane];
  }
}

#include "costep/detail/kernels/loops.inc"
}  // namespace portable

#ifdef __x86_64__

namespace avx2 {
#define COSTEP_TARGET COSTEP_AVX2

inline constexpr int kBytes = 32;
using Floats [[gnu::vector_size(kBytes)]] = float;
using Doubles [[gnu::vector_size(kBytes)]] = double;
using Words [[gnu::vector_size(kBytes)]] = std::uint32_t;

COSTEP_TARGET inline Floats root(Floats x) { return _mm256_sqrt_ps(x); }
COSTEP_TARGET inline Doubles root(Doubles x) { return _mm256_sqrt_pd(x); }
COSTEP_TARGET inline Words load_shorts(const void* from) {
  return reinterpret_cast<Words>(_mm256_cvtepu16_epi32(
      _mm_loadu_si128(static_cast<const __m128i*>(from))));
}
COSTEP_TARGET inline void store_shorts(void* to, Words words) {
  const auto both = reinterpret_cast<__m256i>(words);
  _mm_storeu_si128(static_cast<__m128i*>(to),
                   _mm_packus_epi32(_mm256_castsi256_si128(both),
                                    _mm256_extracti128_si256(both, 1)));
}
COSTEP_TARGET inline Floats load_halves(const void* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(from)));
}
COSTEP_TARGET inline void store_halves(void* to, Floats x) {
  _mm_storeu_si128(static_cast<__m128i*>(to),
                   _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

/// Rounds both registers at once, in 16-bit lanes: the upper half of a number
/// grows if the lower, less one where the upper is even, has its top bit set.
COSTEP_TARGET inline Words round_even_odd(const Floats& even,
                                          const Floats& odd) {
  const auto a = reinterpret_cast<__m256i>(even);
  const auto b = reinterpret_cast<__m256i>(odd);
  const __m256i upper = _mm256_blend_epi16(_mm256_srli_epi32(a, 16), b, 0xaa);
  const __m256i lower = _mm256_blend_epi16(a, _mm256_slli_epi32(b, 16), 0xaa);
  const __m256i biased = _mm256_subs_epu16(
      lower, _mm256_andnot_si256(upper, _mm256_set1_epi16(1)));
  return reinterpret_cast<Words>(
      _mm256_sub_epi16(upper, _mm256_srai_epi16(biased, 15)));
}

#include "costep/detail/kernels/loops.inc"
}  // namespace avx2

namespace avx512 {
#define COSTEP_TARGET COSTEP_AVX512

inline constexpr int kBytes = 64;
using Floats [[gnu::vector_size(kBytes)]] = float;
using Doubles [[gnu::vector_size(kBytes)]] = double;
using Words [[gnu::vector_size(kBytes)]] = std::uint32_t;

COSTEP_TARGET inline Floats root(Floats x) { return _mm512_sqrt_ps(x); }
COSTEP_TARGET inline Doubles root(Doubles x) { return _mm512_sqrt_pd(x); }
COSTEP_TARGET inline Words load_shorts(const void* from) {
  return reinterpret_cast<Words>(_mm512_cvtepu16_epi32(
      _mm256_loadu_si256(static_cast<const __m256i*>(from))));
}
COSTEP_TARGET inline void store_shorts(void* to, Words words) {
  _mm256_storeu_si256(static_cast<__m256i*>(to),
                      _mm512_cvtepi32_epi16(reinterpret_cast<__m512i>(words)));
}
COSTEP_TARGET inline Floats load_halves(const void* from) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(static_cast<const __m256i*>(from)));
}
COSTEP_TARGET inline void store_halves(void* to, Floats x) {
  _mm256_storeu_si256(static_cast<__m256i*>(to),
                      _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

#include "costep/detail/kernels/loops.inc"
}  // namespace avx512

#endif

/// Calls `loop` with the Target of `isa`.
template <class Loop>
auto with_target([[maybe_unused]] Isa isa, const Loop& loop) {
#ifdef __x86_64__
  if (isa == Isa::kAvx512) {
    return loop(avx512::Target{});
  }
  if (isa == Isa::kAvx2) {
    return loop(avx2::Target{});
  }
#endif
  return loop(portable::Target{});
}

}  // namespace costep::kernels
