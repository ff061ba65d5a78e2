#include "costep/rpc/core/departure.h"

#include "costep/rpc/core/core.h"

namespace costep::rpc::detail {

Departure::Departure(Core& core, size_t world_size)
    : core_(core), peers_(world_size) {}

void Departure::count_sent(int peer) {
  const std::lock_guard lock(mutex_);
  ++peers_[peer].sent;
}

void Departure::count_received(int peer) {
  const std::lock_guard lock(mutex_);
  ++peers_[peer].received;
}

void Departure::on_packet(int peer, const Packet& packet) {
  const std::lock_guard lock(mutex_);
  if (packet.header.kind == wire::Kind::kTally) {
    rounds_[packet.header.id][peer] = result_of<Tally>({packet.body});
  } else {
    peers_[peer].finished = finished_ = true;
  }
  changed_.notify_all();
}

void Departure::on_death(int peer, const std::string& notice) {
  const std::lock_guard lock(mutex_);
  if (!peers_[peer].finished) {
    peers_[peer].death = notice;
  }
  changed_.notify_all();
}

void Departure::stop(const std::string& notice) {
  const std::lock_guard lock(mutex_);
  stopped_ = notice;
  changed_.notify_all();
}

Departure::Tally Departure::tally() {
  const std::lock_guard lock(mutex_);
  Tally tally;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (peers_[rank].death) {
      tally.dead.push_back(rank);
    } else {
      tally.sent += peers_[rank].sent;
      tally.received += peers_[rank].received;
    }
  }
  return tally;
}

bool Departure::balances(const Round& round) {
  int64_t travelling = 0;
  for (const auto& [rank, tally] : round) {
    if (tally.dead != round.begin()->second.dead) {
      return false;
    }
    travelling += tally.sent - tally.received;
  }
  return travelling == 0;
}

template <class Heard>
void Departure::wait_for_all(Clock::time_point deadline, Heard heard) {
  std::unique_lock lock(mutex_);
  int missing = 0;
  if (!wait_until(changed_, lock, deadline, &core_.options().interrupt, [&] {
        if (stopped_) {
          throw CommError(*stopped_);
        }
        for (missing = 0; missing < std::ssize(peers_); ++missing) {
          if (!peers_[missing].death && !heard(missing)) {
            return false;
          }
        }
        return true;
      })) {
    throw TimeoutError("RPC timeout: shutdown timed out waiting for " +
                       core_.label(missing));
  }
}

void Departure::wait(Clock::time_point deadline) {
  Round previous;
  for (uint64_t number = 0;; ++number) {
    if (Clock::now() >= deadline || !core_.calls().wait_idle(deadline) ||
        !core_.pool().wait_idle(deadline, &core_.options().interrupt)) {
      throw TimeoutError(
          "RPC timeout: shutdown timed out with calls still in flight");
    }
    core_.broadcast(
        {{.kind = wire::Kind::kTally, .id = number}, pack_all(tally()).body});
    wait_for_all(deadline, [&](int rank) {
      return finished_ || rounds_[number].contains(rank);
    });
    std::unique_lock lock(mutex_);
    Round round = std::move(rounds_[number]);
    rounds_.erase(number);
    if (finished_ || (round == previous && balances(round))) {
      break;
    }
    lock.unlock();
    if (round == previous) {
      // A packet is slow or a death is not yet known everywhere: do not spin.
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    if (core_.options().interrupt) {
      core_.options().interrupt();
    }
    previous = std::move(round);
  }
  core_.broadcast({{.kind = wire::Kind::kFinished}});
  wait_for_all(deadline, [&](int rank) { return peers_[rank].finished; });

  const std::lock_guard lock(mutex_);
  std::string deaths;
  for (const Peer& peer : peers_) {
    if (peer.death) {
      deaths += (deaths.empty() ? "" : "; ") + *peer.death;
    }
  }
  if (!deaths.empty()) {
    throw CommError("RPC has shut down, but not every worker took part: " +
                    deaths);
  }
}

}  // namespace costep::rpc::detail
