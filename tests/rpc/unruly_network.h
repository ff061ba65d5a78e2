#pragma once

#include <map>
#include <mutex>
#include <random>

#include "costep/rpc/transport/frames.h"
#include "tests/rpc/support.h"

namespace costep::rpc::test {

/// A network that keeps no order, not even between two workers. It delivers a
/// random pending event each time, and holds a few back for long. When a worker
/// closes, each other learns of it at its own random moment, and loses what had
/// not arrived by then.
class UnrulyNetwork {
 public:
  UnrulyNetwork(int size, unsigned seed)
      : listeners_(size),
        buried_(size, std::vector<bool>(size)),
        random_(seed) {}

  /// Starts the agents, which must end before the network does.
  Job start(const Functions& functions, const AgentOptions& options = {}) {
    std::vector<WorkerInfo> workers;
    workers.reserve(listeners_.size());
    for (int rank = 0; rank < std::ssize(listeners_); ++rank) {
      workers.push_back({"worker" + std::to_string(rank), rank});
    }
    std::vector<std::unique_ptr<Agent>> agents;
    agents.reserve(workers.size());
    for (const WorkerInfo& worker : workers) {
      agents.push_back(std::make_unique<Agent>(std::make_shared<detail::Core>(
          detail::Mesh{workers, worker.id,
                       std::make_unique<Port>(*this, worker.id)},
          functions, options, detail::Binding{})));
    }
    thread_ = std::jthread([this](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        deliver_one();
      }
    });
    return Job(std::move(agents));
  }

 private:
  using Listener = detail::Transport::Listener;

  struct Event {
    int from;
    int to;
    std::vector<std::string> frames;  // None, for a death.
    int64_t due = 0;
  };

  struct Port final : detail::Transport {
    Port(UnrulyNetwork& network, int rank) : network(network), rank(rank) {}

    void start(Listener& listener) override {
      network.listeners_[rank] = &listener;
    }
    void send(int peer, const detail::Packet& packet) override {
      if (!closed) {
        detail::BufferPool buffers;
        network.add(
            {rank, peer, detail::encode(packet, rank, nullptr, buffers)});
      }
    }
    void expel(int peer, const std::string&) override {
      network.add({peer, rank});
    }
    void close() override {
      closed = true;
      const std::lock_guard lock(network.delivering_);
      network.listeners_[rank] = nullptr;
      for (int peer = 0; peer < std::ssize(network.listeners_); ++peer) {
        network.add({rank, peer}, /*after_the_rest=*/network.orderly_exits);
      }
    }

    UnrulyNetwork& network;
    int rank;
    std::atomic<bool> closed = false;
  };

  void add(Event event, bool after_the_rest = false) {
    const std::lock_guard lock(mutex_);
    event.due = now_ + random_() % (random_() % 8 == 0 ? 200 : 10);
    if (after_the_rest) {
      event.due = now_ + 200;
    }
    events_.emplace(event.due, std::move(event));
  }

  void deliver_one() {
    std::unique_lock lock(mutex_);
    if (events_.empty() || events_.begin()->first > now_) {
      now_ += 5;
      lock.unlock();
      std::this_thread::sleep_for(10us);
      return;
    }
    const Event event = std::move(events_.extract(events_.begin()).mapped());
    lock.unlock();
    const std::lock_guard delivering(delivering_);
    Listener* listener = listeners_[event.to];
    if (listener == nullptr || buried_[event.to][event.from]) {
      return;
    }
    if (event.frames.empty()) {
      buried_[event.to][event.from] = true;
      listener->on_death(event.from, "has died");
    }
    detail::Decoder decoder;
    detail::BufferPool buffers;
    for (const std::string& frame : event.frames) {
      wire::Reader in(frame);
      const wire::FrameType type = wire::get_prefix(in).type;
      if (auto packet = decoder.feed(type, in, nullptr, buffers)) {
        listener->on_packet(event.from, std::move(*packet));
      }
    }
    listener->on_tick();
  }

  std::mutex delivering_;
  std::vector<Listener*> listeners_;
  std::vector<std::vector<bool>> buried_;

  std::mutex mutex_;
  std::mt19937 random_;
  int64_t now_ = 0;
  std::multimap<int64_t, Event> events_;
  std::jthread thread_;

 public:
  /// Whether a worker's last packets arrive before the news that it has closed.
  std::atomic<bool> orderly_exits = false;
};

}  // namespace costep::rpc::test
