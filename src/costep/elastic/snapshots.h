#pragma once

// A *snapshot* is a checkpoint whose pieces stay in memory. Every rank has its
// tree, and a *pool* of the pieces that it has saved itself or holds for
// another rank. A piece is named by its contents, so any pool can serve any
// snapshot. A snapshot is *whole* while the living ranks' pools cover its tree.
//
// A rank keeps its last two. If a rank dies while the newer is being taken, the
// older is still whole.

#include <deque>

#include "costep/checkpoint/session.h"

namespace costep::elastic::detail {

using checkpoint::detail::Communicator;
using checkpoint::detail::Json;
using checkpoint::detail::Pool;
using MakeState = std::function<checkpoint::State()>;

/// One rank's snapshots. Every rank of `comm` makes the same calls.
class Snapshots {
 public:
  /// Takes one of the state before step `index`. Each piece gets `copies`
  /// holders, on at least two hosts if there are two. hosts[r] is the first
  /// rank on the host of rank r. Refuses a state that would not load on another
  /// number of ranks.
  void take(const MakeState& make_state, std::int64_t index,
            const Communicator& comm, const std::vector<int>& hosts,
            int copies);

  /// Loads the newest whole one, unless it is from before step `earliest`.
  /// Returns whether it has.
  bool restore(const MakeState& make_state, std::int64_t earliest,
               const Communicator& comm);

 private:
  struct Snapshot {
    std::int64_t index = 0;
    checkpoint::detail::Manifest manifest;
    Pool pool;
    std::vector<at::Tensor> buffers;  // under the pieces that are its own
  };

  std::deque<Snapshot> kept_;
};

}  // namespace costep::elastic::detail
