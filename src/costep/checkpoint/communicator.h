#pragma once

#include <functional>
#include <string>
#include <vector>

#include "costep/base/deadline.h"
#include "costep/comm/group.h"

namespace costep::checkpoint::detail {

/// The ranks that save or load together: a group, or this process alone.
class Communicator {
 public:
  /// `interrupt` can end a wait for another job's lock.
  explicit Communicator(Interrupt interrupt = {})
      : interrupt_(std::move(interrupt)) {}
  explicit Communicator(const Group& group, Interrupt interrupt = {});

  int rank() const { return group_.is_member() ? group_.rank() : 0; }
  int size() const { return group_.is_member() ? group_.size() : 1; }
  bool leads() const { return rank() == 0; }
  const Group& group() const { return group_; }
  const Interrupt& interrupt() const { return interrupt_; }

  /// The same ranks on a channel of their own, for another thread. That takes
  /// long to connect, so it is `earlier` if all have kept the same one.
  Communicator apart(const Communicator& earlier) const;

  /// For a wait of one rank, which ends before its peers give it up.
  costep::detail::Deadline deadline() const;

  /// The text of `root`.
  std::string broadcast(std::string text, int root = 0) const;

  /// Every rank's text on rank 0, and nothing on the others.
  std::vector<std::string> gather(std::string text) const;

  /// Whether `flag` is set on any rank.
  bool any(bool flag) const;

  /// Runs `work`, and waits for all ranks to have. If it threw on any, it
  /// throws on all: a rank's own exception, or else the first rank's message.
  void together(const std::function<void()>& work) const;

  /// Whether to wait for other jobs that use the directory. Without, this job
  /// overtakes them, as it must one whose lock is held by a frozen process.
  bool takes_turns = true;

 private:
  Group group_;
  Interrupt interrupt_;
  std::string name_;  // from apart(): random, and alike on all ranks
};

}  // namespace costep::checkpoint::detail
