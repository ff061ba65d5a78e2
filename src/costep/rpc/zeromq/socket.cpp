#include "costep/rpc/zeromq/socket.h"

#include <array>
#include <cerrno>
#include <random>

#include "costep/error.h"
#include "costep/rpc/transport/buffer_pool.h"
#include "costep/rpc/transport/transport.h"

namespace costep::rpc::detail {
namespace {

void check(bool succeeded, const char* action, std::string_view object = "") {
  if (!succeeded) {
    const char* reason = zmq_strerror(zmq_errno());
    throw CommError(c10::str("ZeroMQ cannot ", action, object, ": ", reason));
  }
}

// A signal's handler can interrupt any call.
template <class Call>
int retry(Call call) {
  int result = call();
  while (result < 0 && zmq_errno() == EINTR) {
    result = call();
  }
  return result;
}

// zmq_close returns before the connections end. A monitor that reported them
// once its watcher had gone would block the I/O thread of the whole hub.
int close_socket(void* socket) {
  zmq_socket_monitor(socket, nullptr, 0);
  return zmq_close(socket);
}

/// The memory of a frame that ZeroMQ is sending.
struct Outgoing {
  static void release(void* /*data*/, void* hint) {
    const std::unique_ptr<Outgoing> sent(static_cast<Outgoing*>(hint));
    if (sent->buffers) {
      sent->buffers->recycle(std::move(sent->bytes));
    }
  }

  std::string bytes;
  std::shared_ptr<BufferPool> buffers;
};

}  // namespace

Hub::Hub() : context_(zmq_ctx_new()) { check(context_ != nullptr, "start"); }

Hub::~Hub() {
  retry([&] { return zmq_ctx_term(context_); });
}

std::shared_ptr<Hub> make_hub() { return std::make_shared<Hub>(); }

Socket::Socket(std::shared_ptr<Hub> hub, int type)
    : hub_(std::move(hub)),
      socket_(zmq_socket(hub_->get(), type), close_socket) {
  check(socket_ != nullptr, "open a socket");
  set(ZMQ_LINGER, 0);
  set(ZMQ_SNDHWM, 0);
  set(ZMQ_RCVHWM, 0);
}

void Socket::set(int option, std::string_view value) {
  check(zmq_setsockopt(socket_.get(), option, value.data(), value.size()) == 0,
        "set option ", std::to_string(option));
}

std::string Socket::bind(const std::string& endpoint) {
  check(retry([&] { return zmq_bind(socket_.get(), endpoint.c_str()); }) == 0,
        "listen on ", endpoint);
  if (!endpoint.ends_with('*')) {
    return endpoint;
  }
  std::array<char, 256> bound{};
  size_t size = bound.size();
  check(zmq_getsockopt(socket_.get(), ZMQ_LAST_ENDPOINT, bound.data(), &size) ==
            0,
        "find the port of ", endpoint);
  return bound.data();
}

void Socket::connect(const std::string& endpoint) {
  check(
      retry([&] { return zmq_connect(socket_.get(), endpoint.c_str()); }) == 0,
      "connect to ", endpoint);
}

Socket Socket::monitor(int events) {
  const std::string endpoint = random_endpoint("inproc://");
  check(zmq_socket_monitor(socket_.get(), endpoint.c_str(), events) == 0,
        "monitor a socket");
  Socket watcher(hub_, ZMQ_PAIR);
  watcher.connect(endpoint);
  return watcher;
}

bool Socket::send(std::string bytes, bool more,
                  std::shared_ptr<BufferPool> buffers) {
  const int flags = ZMQ_DONTWAIT | (more ? ZMQ_SNDMORE : 0);
  constexpr size_t kCheaperToCopy = 1024;
  if (bytes.size() <= kCheaperToCopy) {
    return retry([&] {
             return zmq_send(socket_.get(), bytes.data(), bytes.size(), flags);
           }) >= 0;
  }
  Frame frame;
  auto* owner = new Outgoing{std::move(bytes), std::move(buffers)};
  zmq_msg_init_data(frame.get(), owner->bytes.data(), owner->bytes.size(),
                    Outgoing::release, owner);
  return retry([&] {
           return zmq_msg_send(frame.get(), socket_.get(), flags);
         }) >= 0;
}

bool Socket::receive(Frame& frame, bool wait) {
  return retry([&] {
           return zmq_msg_recv(frame.get(), socket_.get(),
                               wait ? 0 : ZMQ_DONTWAIT);
         }) >= 0;
}

int Socket::descriptor() const {
  int descriptor = -1;
  size_t size = sizeof descriptor;
  check(zmq_getsockopt(socket_.get(), ZMQ_FD, &descriptor, &size) == 0,
        "find a socket's descriptor");
  return descriptor;
}

std::string random_endpoint(const std::string& scheme) {
  std::random_device random;
  return c10::str(scheme, "costep-rpc-", random(), "-", random(), "-", random(),
                  "-", random());
}

}  // namespace costep::rpc::detail
