#pragma once

// What Group hands to a back end, and the check that ranks hand over the same.

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>
#include <c10/util/ArrayRef.h>
#include <c10/util/SmallVector.h>

#include <optional>
#include <span>
#include <string>

#include "costep/base/deadline.h"
#include "costep/comm/reduce_op.h"
#include "costep/kernels/reduce.h"

namespace c10 {
struct StorageImpl;
}

namespace costep::detail {

class SlowWait;

/// The calls as the user knows them.
enum class Op : std::uint8_t {
  kBarrier,
  kBroadcast,
  kAllReduce,
  kReduce,
  kAllGather,
  kGather,
  kScatter,
  kReduceScatter,
  kAllToAll,
  kSend,
  kRecv,
  kSplit,
  kAllocate
};

const char* name_of(Op op);
const char* name_of(ReduceOp::Kind kind);
bool reduces(Op op);
kernels::Combine combine_of(ReduceOp::Kind kind);

/// What all ranks of a call must agree on, besides the sizes.
struct Signature {
  Op op = Op::kBarrier;
  c10::ScalarType dtype = c10::ScalarType::Byte;
  ReduceOp::Kind reduce = ReduceOp::kSum;
  bool direct = false;  ///< the pieces are in GPU memory
  std::int32_t root = -1;
  std::uint64_t layout = 0;  ///< a digest of what was packed into the call

  bool operator==(const Signature&) const = default;
};

/// Consecutive bytes of a tensor.
struct Piece {
  std::byte* data = nullptr;
  std::int64_t bytes = 0;
  c10::StorageImpl* storage = nullptr;

  /// The bytes that lie in [offset, offset + length).
  Piece window(std::int64_t offset, std::int64_t length) const {
    return offset < bytes
               ? Piece{data + offset, std::min(length, bytes - offset), storage}
               : Piece{};
  }
};

using Pieces = std::span<const Piece>;
using PieceList = c10::SmallVector<Piece, 8>;

/// A list of `count` empty pieces.
inline PieceList no_pieces(std::size_t count) {
  PieceList pieces;
  pieces.resize(count);
  return pieces;
}

/// Copies `to.bytes` bytes, unless they are already there.
void copy_into(const Piece& to, const std::byte* from);

std::int64_t total_bytes(Pieces pieces);

/// `whole` in `count` pieces of about equal size, cut between cache lines. The
/// last ones may be empty.
PieceList cut_into_lines(const Piece& whole, std::int64_t count);

/// The pieces as one, if they follow each other in one storage.
std::optional<Piece> join(Pieces pieces);

/// Refuses a root that is not one of `size` ranks.
void check_root(const char* op, int root, int size);

/// How many rows of a tensor go to each of `size` ranks: `splits`, checked, or
/// even shares if there are none.
std::vector<std::int64_t> rows_by_rank(const char* op, c10::IntArrayRef shape,
                                       c10::IntArrayRef splits, int size);

/// One call in progress.
struct Call {
  Signature signature;
  std::uint64_t number;  ///< in the group, from 1
  int group_size;
  std::chrono::milliseconds timeout;
  const Interrupt* interrupt;
  Clock::duration waited{};
  c10::Device device = c10::kCPU;  ///< of the pieces

  SlowWait* slow = nullptr;  ///< which `interrupt` keeps informed

  /// In an average over unequal hosts, each one's share of the ranks.
  std::span<const double> shares = {};

  /// The call that this one only helps with, and that messages name.
  const Call* part_of = nullptr;

  /// The ranks have compared this call, and its further sizes follow from what
  /// they have exchanged.
  bool agreed = false;

  Deadline deadline() const { return {timeout, *interrupt}; }
  std::int64_t item_bytes() const {
    return static_cast<std::int64_t>(c10::elementSize(signature.dtype));
  }
  kernels::Reduction reduction() const;

  /// "all_reduce (call 3)".
  std::string describe() const;
};

/// The byte counts that a rank states for a call. Either all ranks state the
/// same list or, pairwise, each lists what it sends to every rank and then what
/// it expects from every rank.
using Sizes = c10::SmallVector<std::int64_t, 16>;

Sizes sizes_of(Pieces first, Pieces second = {});

/// What one rank says that it is doing.
struct Statement {
  int rank;  ///< for messages
  Signature signature;
  std::span<const std::int64_t> sizes;
};

/// Throws a CommError that names both sides if two statements disagree.
void check_agreement(std::span<const Statement> statements, bool pairwise);

}  // namespace costep::detail
