#pragma once

#include <deque>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "costep/base/descriptor.h"

namespace costep::rpc::detail {

/// A short cut for small frames between the processes of one host. ZeroMQ hands
/// each frame to an I/O thread at both ends, which doubles a small call's time.
/// Here the sender writes straight to a socket that the receiver's thread
/// polls.
///
/// It never blocks or queues: what does not fit goes the *slow* way, by ZeroMQ.
/// A sender's frames still arrive in order. Each fast frame says how many slow
/// ones came before it, and waits for those. It is also in the socket before
/// any later slow one is sent, so the receiver empties the socket before it
/// delivers a slow frame.
class FastPath {
 public:
  using Deliver = std::function<void(std::string_view frame)>;

  FastPath(int rank, int world_size);

  /// What a peer needs in order to send here. It has no name to connect to.
  int entrance() const { return entrance_.get(); }
  void connect(int peer, costep::detail::Descriptor entrance);

  /// For one sending thread at a time. `send` is false if the frame must go the
  /// slow way, and every frame that does must be counted.
  bool send(int peer, std::string_view frame);
  void count_slow_sent(int peer) { ++peers_[peer].slow_sent; }

  /// For the receiving thread: readable when there is something to collect.
  int exit() const { return exit_.get(); }

  /// Takes one frame from the socket, and delivers it if its turn has come.
  /// False if there was none.
  bool collect(const Deliver& deliver);

  /// Delivers a slow frame from `peer`, between the fast frames around it.
  void receive_slow(int peer, std::string_view frame, const Deliver& deliver);

 private:
  struct Peer {
    costep::detail::Descriptor entrance;
    uint64_t slow_sent = 0;
    uint64_t slow_received = 0;
    std::deque<std::pair<uint64_t, std::string>> early;
  };

  const int rank_;
  costep::detail::Descriptor entrance_;
  costep::detail::Descriptor exit_;
  std::deque<Peer> peers_;
  std::vector<char> buffer_;
};

}  // namespace costep::rpc::detail
