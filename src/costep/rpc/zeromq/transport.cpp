// Moves packets over the links of links.h, and decides when a peer is lost.
//
// One thread receives, and counts time in *ticks*. Every few ticks it sends a
// heartbeat to each peer. A peer is lost when its connection closes, or when
// nothing has come from it for `heartbeat_timeout`.
//
// A lost peer is first *expelled*: it gets a few ticks in which its last
// packets may arrive. Then it is *buried*: the listener hears of its death, and
// nothing more from it. A worker that leaves sends a *farewell* to each peer,
// and waits for a *parting* in answer, which shows that its packets arrived.
// The frames are described in docs/reference/rpc-protocol.md.

#include "costep/rpc/transport/transport.h"

#include <c10/util/Exception.h>
#include <poll.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <deque>
#include <mutex>
#include <thread>

#include "costep/rpc/core/spinner.h"
#include "costep/rpc/error.h"
#include "costep/rpc/transport/frames.h"
#include "costep/rpc/zeromq/links.h"

namespace costep::rpc::detail {
namespace {

using wire::FrameType;

constexpr auto kTick = std::chrono::milliseconds(50);
constexpr int kTicksPerHeartbeat = 5;
// A peer's last packets come over another connection than the one whose closing
// reports its death, so they get a moment to arrive.
constexpr int kTicksOfGrace = 3;
constexpr auto kLongestFarewell = std::chrono::seconds(2);

// A launcher reports the first process to fail. So the others on its host hear
// of a worker that is exiting only once its process has ended, or is stuck.
constexpr std::string_view kExiting = "has ended without calling shutdown()";
constexpr int kTicksToExit = 200;

bool has_ended(const costep::detail::Descriptor& process) {
  pollfd watched{process.get(), POLLIN};
  return process && poll(&watched, 1, 0) == 1;
}

void warn_of_refusal(const std::exception& error) {
  TORCH_WARN_ONCE("costep RPC refused a frame: ", error.what());
}

class ZeroMqTransport final : public Transport {
 public:
  ZeroMqTransport(std::unique_ptr<Links> links, Seconds heartbeat_timeout)
      : links_(std::move(links)),
        peers_(links_->peers.size()),
        heartbeat_timeout_(heartbeat_timeout) {}
  ZeroMqTransport(const ZeroMqTransport&) = delete;
  ZeroMqTransport& operator=(const ZeroMqTransport&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): only a lack of memory throws
  ~ZeroMqTransport() override { ZeroMqTransport::close(); }

  /// Waits until every peer has been heard from.
  void greet(costep::detail::Deadline& deadline);

  void start(Listener& listener) override {
    listener_ = &listener;
    thread_ = std::thread([this] { run(); });
  }

  void send(int peer, const Packet& packet) override;
  void expel(int peer, const std::string& cause) override;
  void expect_exit() override { exiting_ = true; }
  void close() override;

 private:
  struct Peer {
    Decoder decoder;
    // Time is counted in ticks, so a pause of this process blames no peer.
    int64_t silent_ticks = 0;
    int ticks_to_live = -1;  // Counts down once `cause` is known.
    std::string cause;
    std::atomic<bool> dead = false;
  };

  void run();
  void receive_slow(std::string_view frame);
  void receive(std::string_view frame);
  void tick();
  void take_leave();
  void serve_sockets();
  void bury(int peer, const std::string& cause);
  wire::Prefix prefix_of(wire::Reader& frame) const;
  void post(int peer, std::vector<std::string> frames, bool may_go_fast);
  void post(int peer, FrameType type, std::string_view text = "");
  int size() const { return std::ssize(peers_); }

  // Null once closed. Senders copy the pointer under the mutex.
  std::shared_ptr<Links> links_;
  std::mutex outbound_mutex_;
  const int rank_ = links_->rank;
  const pid_t process_ = getpid();

  const std::shared_ptr<BufferPool> buffers_ = std::make_shared<BufferPool>();
  std::deque<Peer> peers_;
  const Seconds heartbeat_timeout_;
  std::vector<std::string> early_frames_;
  const FastPath::Deliver deliver_ = [this](auto frame) { receive(frame); };
  int64_t ticks_ = 0;
  bool had_packet_ = false;
  Listener* listener_ = nullptr;
  std::atomic<bool> closing_ = false;
  std::atomic<bool> exiting_ = false;
  std::thread thread_;
};

void ZeroMqTransport::greet(costep::detail::Deadline& deadline) {
  links_->inbound.set(ZMQ_RCVTIMEO, 2);
  std::vector<int> unheard;
  for (int peer = 0; peer < size(); ++peer) {
    post(peer, FrameType::kHeartbeat);
    unheard.push_back(peer);
  }
  auto give_up = Clock::time_point::max();
  for (Frame frame; !unheard.empty();) {
    serve_sockets();
    if (links_->inbound.receive(frame, /*wait=*/true)) {
      try {
        wire::Reader in(frame.bytes());
        std::erase(unheard, prefix_of(in).source);
        early_frames_.emplace_back(frame.bytes());
      } catch (const wire::Malformed& error) {
        warn_of_refusal(error);
      }
      continue;
    }
    const auto lost = std::ranges::find_if(
        unheard, [&](int peer) { return !peers_[peer].cause.empty(); });
    give_up = lost == unheard.end()
                  ? Clock::time_point::max()
                  : std::min(give_up, Clock::now() + 10 * kTick);
    if (Clock::now() > give_up) {
      const std::string& endpoint = links_->peers[*lost].endpoint;
      throw CommError(c10::str(
          "cannot connect to worker '", links_->workers[*lost].name, "' at ",
          endpoint, ": it has died",
          endpoint.starts_with("tcp") ? ", or cannot be reached" : ""));
    }
    if (deadline.expired()) {
      throw TimeoutError(c10::str("RPC start-up timed out after ",
                                  deadline.seconds(),
                                  " s without a connection from ",
                                  costep::detail::name_ranks(unheard)));
    }
  }
  links_->accept_local_peers();
}

void ZeroMqTransport::send(int peer, const Packet& packet) {
  if (getpid() != process_) {
    refuse("a forked child cannot use its parent's RPC agent");
  }
  std::shared_ptr<Links> links;
  {
    const std::lock_guard lock(outbound_mutex_);
    links = links_;
  }
  if (links && !peers_[peer].dead) {
    post(peer,
         encode(packet, rank_, links->peers[peer].blocks_out.get(), *buffers_),
         /*may_go_fast=*/true);
  }
}

// One lock for all of a packet's frames keeps them together.
void ZeroMqTransport::post(int peer, std::vector<std::string> frames,
                           bool may_go_fast) {
  const std::lock_guard lock(outbound_mutex_);
  if (!links_ || (frames.size() == 1 && may_go_fast &&
                  links_->fast_path.send(peer, frames[0]))) {
    return;
  }
  for (std::string& frame : frames) {
    if (links_->outbound.send(Links::route(peer), /*more=*/true)) {
      const auto buffers = &frame == frames.data() ? nullptr : buffers_;
      links_->outbound.send(std::move(frame), /*more=*/false, buffers);
      links_->fast_path.count_slow_sent(peer);
    }
  }
}

void ZeroMqTransport::post(int peer, FrameType type, std::string_view text) {
  std::string frame;
  wire::put_prefix(frame, {type, static_cast<uint32_t>(rank_)});
  // Those who wait for these, as they start or leave, hear only ZeroMQ.
  post(peer, {frame.append(text)}, /*may_go_fast=*/false);
}

void ZeroMqTransport::run() {
  for (const std::string& frame : std::exchange(early_frames_, {})) {
    receive_slow(frame);
  }
  std::array<pollfd, 2> sockets{{{links_->fast_path.exit(), POLLIN},
                                 {links_->inbound.descriptor(), POLLIN}}};
  const auto is_readable = [&](int milliseconds) {
    return poll(sockets.data(), sockets.size(), milliseconds) > 0;
  };
  Spinner spinner;
  bool slow_may_wait = true;
  auto next_tick = Clock::now() + kTick;
  while (!closing_) {
    // One packet makes another likely, which a heartbeat does not.
    if (slow_may_wait) {
      is_readable(0);
    } else if (!std::exchange(had_packet_, false) ||
               !spinner.spin([&] { return is_readable(0); })) {
      is_readable(kTick.count());
    }
    if (sockets[0].revents != 0) {
      links_->fast_path.collect(deliver_);
    }
    if (slow_may_wait || sockets[1].revents != 0) {
      Frame frame;
      slow_may_wait = links_->inbound.receive(frame);
      if (slow_may_wait) {
        receive_slow(frame.bytes());
      }
    }
    if (const auto now = Clock::now(); now >= next_tick) {
      // Early, so that a poll that times out always leads to a tick.
      next_tick = now + kTick - std::chrono::milliseconds(2);
      tick();
    }
  }
}

wire::Prefix ZeroMqTransport::prefix_of(wire::Reader& frame) const {
  const wire::Prefix prefix = wire::get_prefix(frame);
  wire::require(prefix.source < peers_.size(), "the sender is not in the job");
  return prefix;
}

void ZeroMqTransport::receive_slow(std::string_view frame) try {
  wire::Reader in(frame);
  links_->fast_path.receive_slow(prefix_of(in).source, frame, deliver_);
} catch (const wire::Malformed& error) {
  warn_of_refusal(error);
}

void ZeroMqTransport::receive(std::string_view frame) try {
  wire::Reader in(frame);
  const auto [type, source] = prefix_of(in);
  const auto rank = static_cast<int>(source);
  Peer& peer = peers_[rank];
  peer.silent_ticks = 0;
  if (type == FrameType::kFarewell) {
    post(rank, FrameType::kParting);
    const std::string cause(in.rest());
    if (cause == kExiting && links_->peers[rank].process && rank != rank_) {
      peer.cause = cause;
      peer.ticks_to_live = kTicksToExit;
    } else {
      bury(rank, cause);
    }
  } else if (type == FrameType::kParting) {
    peer.dead = true;
  } else if (type != FrameType::kHeartbeat && !peer.dead && listener_) {
    if (auto packet = peer.decoder.feed(
            type, in, links_->peers[rank].blocks_in.get(), *buffers_)) {
      had_packet_ = true;
      listener_->on_packet(rank, std::move(*packet));
    }
  }
} catch (const std::exception& error) {
  warn_of_refusal(error);
}

void ZeroMqTransport::serve_sockets() {
  if (links_->security) {
    links_->security->admit_clients();
  }
  // An event is two frames, of which the second is the endpoint.
  for (Frame frame; links_->monitor->receive(frame);) {
    for (int peer = 0; peer < size() && !frame.has_more(); ++peer) {
      if (links_->peers[peer].endpoint == frame.bytes()) {
        expel(peer, "has died, or its connection has closed");
      }
    }
  }
}

void ZeroMqTransport::tick() {
  serve_sockets();
  const bool beat = ++ticks_ % kTicksPerHeartbeat == 0;
  for (int rank = 0; rank < size(); ++rank) {
    Peer& peer = peers_[rank];
    if (Links::Peer& link = links_->peers[rank]; beat && link.blocks_out) {
      link.blocks_out->trim(peer.dead);
      if (link.blocks_in) {
        link.blocks_in->trim();
      }
    }
    if (peer.dead || rank == rank_) {
      continue;
    }
    if (beat) {
      post(rank, FrameType::kHeartbeat);
    }
    if ((beat || !peer.cause.empty()) &&
        has_ended(links_->peers[rank].process)) {
      expel(rank, "has died");
      peer.ticks_to_live = std::min(peer.ticks_to_live, kTicksOfGrace);
    }
    if (heartbeat_timeout_.count() > 0 &&
        ++peer.silent_ticks * kTick > heartbeat_timeout_) {
      expel(rank, c10::str("is frozen or cut off: it has been silent for ",
                           heartbeat_timeout_.count(), " s"));
    }
    if (!peer.cause.empty() && --peer.ticks_to_live == 0) {
      post(rank, FrameType::kFarewell, "has given this worker up for dead");
      bury(rank, peer.cause);
    }
  }
  buffers_->trim(Clock::now() - kKeepUnusedFor);
  listener_->on_tick();
}

void ZeroMqTransport::expel(int peer, const std::string& cause) {
  if (peers_[peer].cause.empty()) {
    peers_[peer].cause = cause;
    peers_[peer].ticks_to_live = kTicksOfGrace;
  }
}

void ZeroMqTransport::bury(int peer, const std::string& cause) {
  if (listener_ != nullptr && !peers_[peer].dead.exchange(true)) {
    peers_[peer].decoder = {};
    links_->peers[peer].blocks_in.reset();
    listener_->on_death(peer, cause);
  }
}

void ZeroMqTransport::close() {
  if (closing_.exchange(true)) {
    return;
  }
  if (thread_.joinable()) {
    post(rank_, FrameType::kHeartbeat);  // Wakes the thread.
    thread_.join();
  }
  listener_ = nullptr;
  take_leave();
  buffers_->close();
  std::shared_ptr<Links> links;
  const std::lock_guard lock(outbound_mutex_);
  links.swap(links_);
}

// Waits until the last packets have arrived. ZeroMQ's lingering would do that
// too, but it waits its full time for a peer that has left.
void ZeroMqTransport::take_leave() {
  for (int peer = 0; peer < size(); ++peer) {
    post(peer, FrameType::kFarewell,
         exiting_ ? kExiting
                  : "has shut down abruptly, or has ended without calling "
                    "shutdown()");
  }
  for (const std::string& frame : std::exchange(early_frames_, {})) {
    receive(frame);
  }
  links_->inbound.set(ZMQ_RCVTIMEO, 2);
  const auto is_done = [](const Peer& peer) {
    return peer.dead || !peer.cause.empty();
  };
  for (const auto limit = Clock::now() + kLongestFarewell;
       !std::ranges::all_of(peers_, is_done) && Clock::now() < limit;) {
    serve_sockets();
    if (Frame frame; links_->inbound.receive(frame, /*wait=*/true)) {
      receive(frame.bytes());
    }
  }
}

}  // namespace

Mesh connect(const std::string& name,
             const costep::detail::Rendezvous& rendezvous,
             const AgentOptions& options, const std::shared_ptr<Hub>& hub) {
  costep::detail::Deadline deadline = start_up_deadline(options);
  auto links =
      std::make_unique<Links>(name, rendezvous, options, hub, deadline);
  std::vector<WorkerInfo> workers = links->workers;
  auto transport = std::make_unique<ZeroMqTransport>(std::move(links),
                                                     options.heartbeat_timeout);
  transport->greet(deadline);
  return {std::move(workers), rendezvous.rank, std::move(transport)};
}

}  // namespace costep::rpc::detail
