#pragma once

#include "costep/comm/backend.h"
#include "costep/comm/local/round_barrier.h"

namespace costep::detail {

/// The end of the segment, which grows by a *block* at each allocation: a page
/// of bookkeeping, then an equal part for each rank.
class Arena {
 public:
  /// Where some bytes of this rank lie.
  struct Place {
    std::int64_t block = Post::kNowhere;  ///< the same number on every rank
    std::byte* own = nullptr;             ///< this rank's part
    std::int64_t stride = 0;              ///< from one rank's part to the next

    bool holds(const Piece& piece) const {
      return piece.data >= own && piece.data + piece.bytes <= own + stride;
    }
  };

  explicit Arena(std::int64_t start) : end_(start) {}

  /// Adds a block. All ranks must have agreed on `bytes`.
  Allocation allocate(RoundBarrier& rounds, Call& call, std::int64_t bytes);

  /// The live block that holds `piece`, if there is one.
  Place find(const Piece& piece) const;

 private:
  struct Entry {
    Place place;
    std::weak_ptr<std::byte> alive;
  };

  std::int64_t end_;
  std::map<const std::byte*, Entry, std::greater<>> entries_;
};

}  // namespace costep::detail
