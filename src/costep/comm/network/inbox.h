#pragma once

#include <deque>

#include "costep/comm/call.h"
#include "costep/comm/network/c10d_versions.h"

namespace costep::detail {

/// Where the operands of a Gloo group's reductions arrive: a ring of *slots*,
/// each with a place for one message from every peer.
///
/// A Gloo rank sends only once it has heard that its peer is receiving. These
/// receives stay posted from one call to the next, so a rank that is ahead uses
/// its link at once. A message may be shorter than its place.
class Inbox {
 public:
  Inbox(c10::intrusive_ptr<c10d::ProcessGroup> group, std::int64_t place_bytes);

  std::size_t slots() const { return slots_; }

  /// Posts receives until `count` slots await messages, or all do.
  void expect(std::size_t count);

  /// Waits for the oldest slot, and returns its places by rank. They hold the
  /// messages until the next expect().
  std::vector<std::intptr_t> take(std::chrono::milliseconds timeout);

 private:
  Piece place_of(std::size_t slot, int peer) const;

  c10::intrusive_ptr<c10d::ProcessGroup> group_;
  std::int64_t place_bytes_;
  std::size_t slots_;
  at::Tensor memory_;
  std::size_t taken_ = 0;
  std::deque<std::vector<c10::intrusive_ptr<c10d::Work>>> posted_;
};

}  // namespace costep::detail
