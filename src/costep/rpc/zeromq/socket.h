#pragma once

// ZeroMQ's objects with destructors. Only this folder needs the library.

#include <zmq.h>

#include <memory>
#include <string>
#include <string_view>

namespace costep::rpc::detail {

class BufferPool;

/// A ZeroMQ context.
class Hub {
 public:
  Hub();
  Hub(const Hub&) = delete;
  Hub& operator=(const Hub&) = delete;
  ~Hub();

  void* get() const { return context_; }

 private:
  void* context_;
};

/// One received part of a ZeroMQ message.
class Frame {
 public:
  Frame() { zmq_msg_init(&message_); }
  Frame(const Frame&) = delete;
  Frame& operator=(const Frame&) = delete;
  ~Frame() { zmq_msg_close(&message_); }

  std::string_view bytes() {
    return {static_cast<char*>(zmq_msg_data(&message_)),
            zmq_msg_size(&message_)};
  }
  bool has_more() const { return zmq_msg_more(&message_) != 0; }
  zmq_msg_t* get() { return &message_; }

 private:
  zmq_msg_t message_;
};

/// A ZeroMQ socket, for one thread at a time. Its queues have no limit, since
/// ZeroMQ's would count messages and hold up replies; see core/window.h.
class Socket {
 public:
  Socket(std::shared_ptr<Hub> hub, int type);

  /// Options apply to the later calls of bind and connect.
  template <class Number>
    requires std::is_arithmetic_v<Number>
  void set(int option, Number value) {
    set(option, {reinterpret_cast<const char*>(&value), sizeof value});
  }
  void set(int option, std::string_view value);

  /// Returns the endpoint, with any wildcard filled in.
  std::string bind(const std::string& endpoint);
  void connect(const std::string& endpoint);

  /// A socket that receives the `events` of this one's connections.
  Socket monitor(int events);

  /// Never blocks. False if the destination is gone. Once a large frame has
  /// left, its memory goes to `buffers`, if given.
  bool send(std::string bytes, bool more = false,
            std::shared_ptr<BufferPool> buffers = {});

  /// False if nothing has come: at once, or if `wait`, by the socket's timeout.
  bool receive(Frame& frame, bool wait = false);

  /// Becomes readable if something comes after `receive` has found nothing.
  int descriptor() const;

 private:
  std::shared_ptr<Hub> hub_;
  std::unique_ptr<void, int (*)(void*)> socket_;
};

/// An endpoint such as "inproc://" followed by an unguessable name.
std::string random_endpoint(const std::string& scheme);

}  // namespace costep::rpc::detail
