#include "costep/rpc/transport/fast_path.h"

#include <sys/socket.h>

#include <array>

namespace costep::rpc::detail {
namespace {

// Larger tensors than fit in this go through shared memory.
constexpr size_t kLargestFastFrame = 68 << 10;

struct Stamp {
  uint64_t sender;
  uint64_t slow_before;
};

// Returns what sendmsg or recvmsg does, for a stamp and then `bytes`.
template <class Call>
ssize_t transfer(Call call, int socket, Stamp& stamp, std::string_view bytes) {
  std::array<iovec, 2> parts{{{&stamp, sizeof stamp},
                              {const_cast<char*>(bytes.data()), bytes.size()}}};
  msghdr message{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
  return call(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
}

}  // namespace

FastPath::FastPath(int rank, int world_size)
    : rank_(rank), peers_(world_size), buffer_(kLargestFastFrame) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    costep::detail::throw_errno("cannot open a local socket");
  }
  entrance_ = costep::detail::Descriptor(ends[0]);
  exit_ = costep::detail::Descriptor(ends[1]);
}

void FastPath::connect(int peer, costep::detail::Descriptor entrance) {
  peers_[peer].entrance = std::move(entrance);
}

bool FastPath::send(int peer, std::string_view frame) {
  const Peer& to = peers_[peer];
  Stamp stamp{static_cast<uint64_t>(rank_), to.slow_sent};
  return to.entrance && frame.size() <= kLargestFastFrame &&
         transfer(sendmsg, to.entrance.get(), stamp, frame) > 0;
}

bool FastPath::collect(const Deliver& deliver) {
  Stamp stamp{};
  const ssize_t size =
      transfer(recvmsg, exit(), stamp, {buffer_.data(), buffer_.size()});
  if (size > ssize_t{sizeof stamp} && stamp.sender < peers_.size()) {
    const std::string_view frame(buffer_.data(), size - sizeof stamp);
    if (Peer& from = peers_[stamp.sender];
        stamp.slow_before > from.slow_received) {
      from.early.emplace_back(stamp.slow_before, frame);
    } else {
      deliver(frame);
    }
  }
  return size > 0;
}

void FastPath::receive_slow(int peer, std::string_view frame,
                            const Deliver& deliver) {
  Peer& from = peers_[peer];
  while (from.early.empty() && collect(deliver)) {
  }
  deliver(frame);
  ++from.slow_received;
  while (!from.early.empty() && from.early[0].first <= from.slow_received) {
    deliver(from.early[0].second);
    from.early.pop_front();
  }
}

}  // namespace costep::rpc::detail
