#include "costep/comm/local/copy.h"

#include <cstring>

#include "costep/comm/local/segment.h"

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace costep::detail {
namespace {

/// `to` starts on a cache line, and `bytes` is a number of whole lines.
void stream_lines(std::byte* to, const std::byte* from, std::int64_t bytes) {
#ifdef __x86_64__
#pragma GCC unroll 4
  for (std::int64_t at = 0; at < bytes; at += sizeof(__m128i)) {
    _mm_stream_si128(
        reinterpret_cast<__m128i*>(to + at),
        _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at)));
  }
  _mm_sfence();  // no atomic operation orders these stores
#else
  std::memcpy(to, from, bytes);
#endif
}

}  // namespace

void copy_part(const Piece& to, const std::byte* from, std::int64_t whole) {
  if (whole < kUncachedBytes || to.bytes < kCacheLine || to.data == from) {
    copy_into(to, from);
    return;
  }
  const auto start = reinterpret_cast<std::intptr_t>(to.data);
  const std::int64_t head = round_up(start, kCacheLine) - start;
  const std::int64_t lines = (to.bytes - head) / kCacheLine * kCacheLine;
  copy_into(to.window(0, head), from);
  copy_into(to.window(head + lines, kCacheLine), from + head + lines);
  stream_lines(to.data + head, from + head, lines);
}

void drain_and_refill(std::byte* slot, const Piece& drained,
                      const Piece& next) {
  const std::int64_t both =
      std::min(drained.bytes, next.bytes) / kCacheLine * kCacheLine;
  std::byte* to = drained.data;
  const std::byte* from = next.data;
  for (std::int64_t at = 0; at < both; at += kCacheLine) {
    std::memcpy(to + at, slot + at, kCacheLine);
    std::memcpy(slot + at, from + at, kCacheLine);
  }
  copy_into(drained.window(both, drained.bytes), slot + both);
  const Piece rest = next.window(both, next.bytes);
  copy_into({slot + both, rest.bytes}, rest.data);
}

}  // namespace costep::detail
