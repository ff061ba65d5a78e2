#include "costep/comm/local/arena.h"

namespace costep::detail {

Allocation Arena::allocate(RoundBarrier& rounds, Call& call,
                           std::int64_t bytes) {
  const std::int64_t stride = round_up(std::max<std::int64_t>(bytes, 1), kPage);
  const std::int64_t length = kPage + rounds.size() * stride;
  const std::int64_t start = std::exchange(end_, end_ + length);
  const std::int64_t own = kPage + rounds.rank() * stride;

  // Each rank takes its own pages, which puts them on its NUMA node.
  std::shared_ptr<Mapping> mapping;
  try {
    rounds.segment().reserve(start + own, stride);
    mapping = rounds.segment().map(start, length);
  } catch (const CommError& error) {
    throw CommError(
        c10::str("rank ", rounds.name(rounds.rank()), " ", error.what()));
  }
  rounds.round(call);

  // The last rank to let go returns the memory, as the segment lives on.
  const auto release = [mapping, size = rounds.size(),
                        birthplace = Birthplace()](std::byte*) mutable {
    auto& released = *reinterpret_cast<std::atomic<int>*>(mapping->data());
    if (birthplace.is_here() && ++released == size) {
      mapping->discard();
    }
    mapping = nullptr;
  };
  Allocation allocation{{mapping->data() + own, release}, {}};
  for (int rank = 0; rank < rounds.size(); ++rank) {
    allocation.copies.push_back((rank - rounds.rank()) * stride);
  }
  std::erase_if(entries_,
                [](const auto& entry) { return entry.second.alive.expired(); });
  entries_[allocation.data.get()] = {{start, allocation.data.get(), stride},
                                     allocation.data};
  return allocation;
}

Arena::Place Arena::find(const Piece& piece) const {
  const auto below = entries_.lower_bound(piece.data);
  if (below != entries_.end() && below->second.place.holds(piece) &&
      !below->second.alive.expired()) {
    return below->second.place;
  }
  return {};
}

}  // namespace costep::detail
