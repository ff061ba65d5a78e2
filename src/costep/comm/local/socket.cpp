#include "costep/comm/local/socket.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cstring>
#include <random>

namespace costep::detail {
namespace {

Descriptor open_socket() {
  Descriptor opened(
      socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!opened) {
    throw_errno("cannot open a local socket");
  }
  return opened;
}

/// Calls bind or connect with the abstract address of `name`.
template <class Call>
bool at_address(Call call, const Descriptor& socket, const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX};
  const std::size_t length =
      name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return call(socket.get(), reinterpret_cast<sockaddr*>(&address),
              offsetof(sockaddr_un, sun_path) + 1 + length) == 0;
}

bool is_same_user(const Descriptor& socket) {
  ucred peer{};
  socklen_t length = sizeof peer;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) ==
             0 &&
         peer.uid == geteuid();
}

/// A message of one byte, with room for one descriptor.
struct Envelope {
  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr message{.msg_iov = &data,
                 .msg_iovlen = 1,
                 .msg_control = control.data(),
                 .msg_controllen = control.size()};
};

}  // namespace

Listener::Listener() : socket_(open_socket()) {
  std::random_device random;
  name_ = c10::str("costep-", random(), "-", random(), "-", random(), "-",
                   random());
  if (!at_address(bind, socket_, name_) ||
      listen(socket_.get(), SOMAXCONN) != 0) {
    throw_errno("cannot listen on a local socket");
  }
}

Descriptor Listener::accept() const {
  while (true) {
    Descriptor peer(
        accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!peer && errno != EAGAIN) {
      throw_errno("cannot accept a local connection");
    }
    if (!peer || is_same_user(peer)) {
      return peer;
    }
  }
}

Descriptor connect_to(const std::string& name) {
  Descriptor peer = open_socket();
  if (!at_address(connect, peer, name)) {
    throw_errno("cannot connect to a peer's local socket");
  }
  if (!is_same_user(peer)) {
    throw CommError("a peer's local socket belongs to another user");
  }
  return peer;
}

void send_descriptor(const Descriptor& socket, int passed) {
  Envelope envelope;
  cmsghdr* header = CMSG_FIRSTHDR(&envelope.message);
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  header->cmsg_len = CMSG_LEN(sizeof passed);
  std::memcpy(CMSG_DATA(header), &passed, sizeof passed);
  if (sendmsg(socket.get(), &envelope.message, MSG_NOSIGNAL) < 0) {
    throw_errno("cannot pass shared memory to a peer");
  }
}

Descriptor receive_descriptor(const Descriptor& socket) {
  Envelope envelope;
  if (recvmsg(socket.get(), &envelope.message, MSG_CMSG_CLOEXEC) <= 0) {
    return {};
  }
  const cmsghdr* header = CMSG_FIRSTHDR(&envelope.message);
  if (header == nullptr || header->cmsg_type != SCM_RIGHTS) {
    throw CommError(
        "cannot receive shared memory from a peer: too many open files");
  }
  int passed = -1;
  std::memcpy(&passed, CMSG_DATA(header), sizeof passed);
  return Descriptor(passed);
}

}  // namespace costep::detail
