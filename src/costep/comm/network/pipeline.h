#pragma once

// An all-reduce made of Gloo's messages, with many chunks in flight.
//
// Each rank owns a *share* of each chunk. It receives that share from every
// other rank, reduces them in the order of the ranks, and sends the result
// back. So an element's result does not depend on how the chunks were cut, or
// on when they came. With two ranks, or little data, every rank owns the whole
// chunk: that sends about as much, and nothing has to come back.
//
//   the caller     send(0)  send(1)  send(2) ...            waits until done
//   one thread        reduces 0, returns it;  reduces 1, returns it; ...
//   another                       sees 0 come back;  sees 1 come back; ...
//
// Sends run only as far ahead as the network's delay needs. More would wait in
// a queue on the way, and hold up TCP's acknowledgements for the other
// direction.

#include <condition_variable>
#include <mutex>
#include <thread>

#include "costep/comm/feed.h"
#include "costep/comm/network/inbox.h"

namespace costep::detail {

class Pipeline : public std::enable_shared_from_this<Pipeline> {
 public:
  /// `chunks` are those of Feed::in_chunks().
  Pipeline(c10::intrusive_ptr<c10d::ProcessGroup> group,
           const std::vector<Feed::Item>& chunks, kernels::Reduction reduction,
           kernels::Isa isa, std::chrono::milliseconds timeout,
           std::shared_ptr<Inbox> inbox);

  /// The one that all pipelines of `group` use.
  static std::shared_ptr<Inbox> make_inbox(
      const c10::intrusive_ptr<c10d::ProcessGroup>& group);

  /// Starts the threads. `round_trip` is the network's.
  void start(Clock::duration round_trip);

  /// These two wait for a slice at most, and throw if a transfer has failed.
  bool may_send(std::size_t chunk);
  bool is_done(std::size_t chunk);

  void send(std::size_t chunk);

  /// One of these must follow start(). The first is for when all is done. The
  /// second leaves the threads behind, until Gloo ends their waits.
  void join();
  void abandon();

 private:
  using Transfers = std::vector<c10::intrusive_ptr<c10d::Work>>;

  struct Chunk {
    at::Tensor memory;  ///< keeps the shares alive
    c10::ScalarType dtype;
    PieceList shares;  ///< by owner
    Transfers sends;   ///< which end before it is reduced
    Transfers rest;
  };

  void post(Transfers& list, bool sending, int tag, const auto& piece_for);
  void reduce(std::size_t chunk);
  void complete(Transfers& list) const;

  /// Starts a thread that calls `work` for each chunk that `after` has counted,
  /// and counts it in `count`.
  void start_stage(const std::size_t& after, std::size_t& count,
                   std::function<void(std::size_t)> work);
  bool await(const auto& condition);

  c10::intrusive_ptr<c10d::ProcessGroup> group_;
  const int rank_;
  const int size_;
  const kernels::Reduction reduction_;
  const kernels::Isa isa_;
  const std::chrono::milliseconds timeout_;
  bool owns_whole_;
  std::vector<Chunk> chunks_;
  std::size_t awaited_ = 0;  // own shares whose operands are yet to be taken
  std::size_t lead_ = 0;     // the chunks that may be sent, but not yet reduced
  std::shared_ptr<Inbox> inbox_;
  std::vector<std::thread> stages_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::size_t sent_ = 0;
  std::size_t reduced_ = 0;
  std::size_t returned_ = 0;
  std::exception_ptr failure_;
};

}  // namespace costep::detail
