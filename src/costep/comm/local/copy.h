#pragma once

// Copies into and out of shared memory. Between cores that share no cache, to
// write a line that the other has read costs more than the trip through memory.

#include "costep/comm/call.h"

namespace costep::detail {

/// From this many bytes on, a call's data would not stay in the caches anyway.
inline constexpr std::int64_t kUncachedBytes = 8 << 20;

/// As copy_into(), for one part of `whole` bytes. Parts of a large whole are
/// written past the caches, where the processor can.
void copy_part(const Piece& to, const std::byte* from, std::int64_t whole);

/// Copies `slot` into `drained`, and `next` into `slot`, a line at a time, so
/// that each line comes to this core once.
void drain_and_refill(std::byte* slot, const Piece& drained, const Piece& next);

}  // namespace costep::detail
