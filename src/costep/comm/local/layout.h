#pragma once

// What lies in a *segment*, the memory that the ranks of one host share. All of
// it starts as zeros. In order:
//
//   Hall    one                 whether the group has failed, and why
//   Seat    one a rank          whether it has left, and where it awaits mail
//   desk    two a rank          what it says in even and in odd rounds
//   Ring    one each way for    the bytes of messages (mailbox.h)
//           a pair of ranks
//   arena   grows               the blocks of Group::allocate (arena.h)
//
// A desk is a Post, its table, and a *staging area* with a slot of data for
// each rank. round_barrier.h says who may read and write a desk, and when.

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
