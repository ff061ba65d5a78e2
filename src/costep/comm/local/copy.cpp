#include "costep/comm/local/copy.h"

#include <cstring>

#include "costep/comm/local/segment.h"
#include "costep/kernels/copy.h"

namespace costep::detail {

void copy_part(const Piece& to, const std::byte* from, std::int64_t whole) {
  if (whole < kUncachedBytes || to.bytes < kCacheLine || to.data == from) {
    copy_into(to, from);
  } else {
    kernels::copy_past_cache(to.data, from, to.bytes);
  }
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
