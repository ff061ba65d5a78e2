#pragma once

#include <deque>
#include <list>

#include "costep/comm/backend.h"
#include "costep/comm/local/round_barrier.h"

namespace costep::detail {

/// Tagged messages between the ranks of one host.
///
/// A message is a Header and its bytes, streamed through the pair's Ring. One
/// that no receive expects yet is kept on the heap, so it blocks no later one.
/// Whoever waits for a transfer moves all of them. If nobody does for a
/// millisecond, the mailbox's own thread takes over.
class Mailbox : public std::enable_shared_from_this<Mailbox> {
 public:
  explicit Mailbox(std::shared_ptr<RoundBarrier> rounds)
      : rounds_(std::move(rounds)) {}

  void start(Transfer transfer, Completion& completion);

  /// Ends the thread. No transfer may be left.
  void stop();

 private:
  struct Header {
    std::int64_t bytes;
    std::int32_t tag;
    c10::ScalarType dtype;
  };

  /// A transfer that has started. Its clock restarts whenever it moves.
  struct Pending {
    Transfer transfer;
    Clock::time_point moved = Clock::now();
    std::int64_t done = 0;  // of a send: bytes written, with the header
  };

  /// A message whose header has been read.
  struct Arrival {
    int source;
    Header header;
    std::int64_t read = 0;
    std::optional<Pending> receive;
    std::unique_ptr<std::byte[]> early;  // its bytes, until it has a receive
  };

  /// The traffic with one peer.
  struct Lane {
    std::deque<Pending> sends;
    std::optional<std::list<Arrival>::iterator> arriving;
  };

  using Ended = std::vector<Transfer>;

  void drive(c10::function_ref<bool()> satisfied, bool eager);
  void advance();
  void write(int peer, Ended& ended);
  void read(int peer, Ended& ended);
  void match(Ended& ended);
  std::string trouble(const Pending& pending,
                      const std::vector<std::string>& absences) const;
  void for_each_pending(c10::function_ref<void(Pending&)> visit);
  void serve();

  std::shared_ptr<RoundBarrier> rounds_;
  std::mutex mutex_;
  std::condition_variable wanted_;
  std::vector<Lane> lanes_;
  std::list<Pending> receives_;
  std::list<Arrival> arrivals_;
  Clock::time_point inspected_;
  std::atomic<int> pending_ = 0;
  std::atomic<int> waiters_ = 0;
  std::uint64_t started_ = 0;
  bool parked_ = false;
  bool stopping_ = false;
  OwnedThread thread_;
};

}  // namespace costep::detail
