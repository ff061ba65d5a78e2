#pragma once

#include <ATen/core/Tensor.h>

#include "costep/comm/network/backends.h"

namespace costep::detail {

/// Gives every rank the encoded notices of one call, joined. The ranks of a
/// host gather theirs. Its first rank, the *leader*, swaps those with the other
/// leaders in the background, and then hands all to its neighbours.
class NoticeExchange {
 public:
  /// Gathers this host's notices, and starts the swap.
  NoticeExchange(const Routes& routes, const Call& call,
                 const std::string& own);

  /// The notices of this host.
  const std::string& nearby() const { return nearby_; }

  /// Whether this rank gets all notices without a leader's help.
  bool is_first_to_know() const {
    return routes_.far != nullptr || routes_.hosts.size() == 1;
  }

  /// Whether this is a leader whose swap has ended.
  bool has_arrived() const { return swap_ && swap_->done(); }

  /// Waits for all notices. Only for a rank that is first to know.
  std::string await();

  /// Passes the result of await() to the ranks that did not call it.
  void share(std::string& all);

  /// After a disagreement, lets every rank learn of it before this one closes
  /// its connections.
  void conclude(const std::string& reason);

  /// Throws if the group has failed on this host.
  void check_neighbours() const;

  Clock::duration waited() const { return call_.waited; }

 private:
  void start_swap();

  const Routes& routes_;
  const std::vector<int>& neighbours_;
  Call call_;  ///< the same on all ranks, whatever they have called
  std::string nearby_;
  at::Tensor incoming_;
  PieceList slots_;  ///< of incoming_, by host
  std::shared_ptr<Completion> swap_;
};

}  // namespace costep::detail
