#pragma once

// How a rank gets from one epoch into the next; board.h has the terms.
//
// Any rank may end an epoch. Each member that is alive then answers. Once all
// have answered or are known to be dead, or `silence` has passed, any rank may
// claim the next epoch: those that have answered, and then the arrivals. The
// first claim counts, so there are never two epochs of one number.
//
// A member that has not answered in time finds itself left out, and arrives
// anew. It cannot reach the others meanwhile, since each epoch has a new group.

#include "costep/elastic/board.h"
#include "costep/elastic/run.h"

namespace costep::elastic::detail {

class Roster {
 public:
  /// Connects to the job's store.
  explicit Roster(const Options& options);

  const Board& board() const { return board_; }

  /// Waits for an epoch that this rank is in, and has not been in before. It
  /// has fewer than `min_ranks` members only if patience has run out, or if it
  /// is a farewell.
  const Epoch& enter();

  /// Whether a rank is waiting for a place.
  bool has_arrivals() const;

  Member self = Member::of_this_process();

  /// This rank has been told to stop, and stays only until the job has saved.
  bool is_leaving = false;

 private:
  void arrive();
  void propose(const Ending& ending, Clock::duration waited) const;
  void add_arrivals(Epoch& next, std::vector<std::string>& news) const;

  const Options& options_;
  int expected_ = 1;  // at the start
  Board board_;
  Epoch epoch_;                // the last that is known
  std::int64_t entered_ = 0;   // the last that enter() has returned
  std::int64_t arrival_ = -1;  // this rank's last
};

}  // namespace costep::elastic::detail
