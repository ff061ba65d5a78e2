#pragma once

#include <c10/util/FunctionRef.h>

#include <vector>

#include "costep/base/owned_thread.h"
#include "costep/comm/local/layout.h"

namespace costep::detail {

/// One rank's view of the segment: the rounds, and who is alive.
///
/// Ranks advance in *rounds*. A rank fills its desk, posts the round's number,
/// and waits until all have; it may then read every desk, and write its own
/// slot of each, until it posts again. Even and odd rounds use different desks.
/// A rank can reuse a desk only after the next round, which proves that
/// everyone has finished with it.
class RoundBarrier {
 public:
  /// One rank of the host.
  struct Member {
    int name;           ///< its rank in the whole group, for messages
    bool same_process;  ///< as this rank
  };

  RoundBarrier(std::shared_ptr<Segment> segment, int rank,
               std::vector<Member> members, std::int64_t chunk_bytes);

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(members_.size()); }
  int name(int rank) const { return members_[rank].name; }
  const Layout& layout() const { return layout_; }
  Segment& segment() const { return *segment_; }

  /// Whether all ranks are threads of this process, and so see all its memory.
  bool one_process() const { return one_process_; }

  /// How long a wait spins and yields before it sleeps.
  const Futex::Patience& patience() const { return patience_; }

  Seat& seat(int rank) const {
    return at<Seat>(sizeof(Hall) + rank * sizeof(Seat));
  }
  Ring& ring(int from, int to) const {
    return at<Ring>(layout_.rings +
                    (to * size() + from) * (sizeof(Ring) + layout_.ring_bytes));
  }

  /// This rank's desk for the coming round.
  Post& next_post() const { return post(rank_, round_ + 1); }
  std::byte* next_staging() const { return staging(next_post()); }

  /// A rank's desk of the round that has just ended.
  Post& last_post(int rank) const { return post(rank, round_); }
  std::byte* last_staging(int rank) const { return staging(last_post(rank)); }

  /// Posts the coming round, and waits for the other ranks to.
  void round(Call& call);

  /// Runs `access`, which uses the peers' own tensors, unless the group has
  /// failed. No thread rank's call throws while a peer is in here.
  void touch(c10::function_ref<void()> access);

  /// Waits until no peer is in touch(). Call it after fail().
  void await_untouched() const;

  bool failed() const { return hall().health != Hall::kWell; }

  /// Fails the group for every rank. The first reason is kept.
  void fail(const std::string& reason) const;
  std::string reason() const;

  /// Why `rank` will never act again: it has left or died. Empty if it may.
  std::string absence(int rank) const;

  /// Tells the other ranks that this one has dropped the group.
  void leave() const;

  /// Wakes `rank` if it waits for a message, or for room to send one.
  void notify(int rank) const;

 private:
  template <class T>
  T& at(std::int64_t offset) const {
    return *reinterpret_cast<T*>(mapping_->data() + offset);
  }
  Hall& hall() const { return at<Hall>(0); }
  Post& post(int rank, std::uint32_t round) const {
    return at<Post>(layout_.desks + (2 * rank + round % 2) * layout_.desk);
  }
  std::byte* staging(Post& post) const {
    return reinterpret_cast<std::byte*>(&post) + layout_.post;
  }
  bool has_posted(int rank) const { return last_post(rank).round == round_; }

  void wake_all() const;
  void diagnose(const Call& call, Deadline& deadline) const;

  std::shared_ptr<Segment> segment_;
  int rank_;
  std::vector<Member> members_;
  Layout layout_;
  std::shared_ptr<Mapping> mapping_;
  bool one_process_;
  Futex::Patience patience_;
  Birthplace birthplace_;
  std::uint32_t round_ = 0;
};

}  // namespace costep::detail
