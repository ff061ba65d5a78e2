#include "costep/kernels/copy.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace costep::kernels {

void copy_past_cache(void* to, const void* from, std::size_t bytes) {
  auto* out = static_cast<std::byte*>(to);
  const auto* in = static_cast<const std::byte*>(from);
  std::size_t at = 0;
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)  // which cannot see it
  constexpr std::size_t kWidth = sizeof(__m128i);
  constexpr std::size_t kLine = 64;  // A part of one would be flushed alone.
  at = std::min(bytes, -reinterpret_cast<std::uintptr_t>(out) % kLine);
  std::memcpy(out, in, at);
  const std::size_t end = bytes - (bytes - at) % kLine;
#pragma GCC unroll 4
  for (; at < end; at += kWidth) {
    _mm_stream_si128(
        reinterpret_cast<__m128i*>(out + at),
        _mm_loadu_si128(reinterpret_cast<const __m128i*>(in + at)));
  }
  _mm_sfence();  // or a later barrier would not order these stores
#endif
  std::memcpy(out + at, in + at, bytes - at);
}

}  // namespace costep::kernels
