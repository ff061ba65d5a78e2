#pragma once

// What lies in a local group's segment. All of it starts as zeros:
//
//   a Hall, a Seat a rank, two desks a rank, a Ring a pair of ranks; the arena.
//
// A desk is a Post, its tables and a staging area of one slot a rank.

#include <array>

#include "costep/comm/call.h"
#include "costep/comm/local/futex.h"
#include "costep/comm/local/segment.h"

namespace costep::detail {

/// Keeps what different ranks write in different pairs of cache lines, since
/// processors fetch lines in pairs.
inline constexpr std::int64_t kApart = 2 * kCacheLine;

struct Hall {
  enum Health : std::uint32_t { kWell, kFailing, kFailed };

  /// kFailed once `reason` is whole.
  alignas(kApart) std::atomic<Health> health;
  Futex futex;  ///< for rounds
  std::array<char, 1024> reason;
};

struct Seat {
  alignas(kApart) std::atomic<bool> left;
  alignas(kApart) std::atomic<bool> touching;       ///< its peers' own tensors
  alignas(kApart) std::atomic<std::uint32_t> mail;  ///< counts ring changes
  Futex mail_futex;
};

/// What a rank says in a round. Only the first round of a call has more than
/// the number.
struct Post {
  std::atomic<std::uint32_t> round;
  std::uint16_t size_count;
  bool staged;  ///< all that it sends is in the staging area already
  Signature signature;
  std::int64_t block;  ///< where its tensors lie, or kNowhere

  static constexpr std::int64_t kNowhere = -1;

  /// Its Sizes, then where in the block each piece that it sends starts.
  std::int64_t* table() { return reinterpret_cast<std::int64_t*>(this + 1); }
};

/// A queue of bytes from one rank to another, followed by those bytes.
struct Ring {
  alignas(kApart) std::atomic<std::int64_t> written;
  alignas(kApart) std::atomic<std::int64_t> read;

  std::byte* bytes() { return reinterpret_cast<std::byte*>(this + 1); }
};

/// The offsets of these parts.
struct Layout {
  Layout(std::int64_t size, std::int64_t chunk_bytes)
      : slot(round_up(std::max<std::int64_t>(chunk_bytes / size, 1),
                      kCacheLine)),
        post(round_up(sizeof(Post) + 3 * size * sizeof(std::int64_t), kApart)),
        desk(round_up(post + size * slot, kApart)),
        ring_bytes(round_up(chunk_bytes, kApart)),
        desks(sizeof(Hall) + size * sizeof(Seat)),
        rings(desks + 2 * size * desk),
        end(round_up(rings + size * size * (sizeof(Ring) + ring_bytes),
                     kPage)) {}

  std::int64_t slot, post, desk, ring_bytes;  // lengths
  std::int64_t desks, rings, end;             // offsets
};

}  // namespace costep::detail
