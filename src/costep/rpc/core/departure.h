#pragma once

#include <condition_variable>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "costep/rpc/core/wait.h"
#include "costep/rpc/transport/transport.h"

namespace costep::rpc::detail {

class Core;

/// Graceful shutdown: finds the moment when nothing is in flight anywhere.
///
/// In each *round*, every living worker waits until it is idle and then tells
/// all the others its *tally*: the packets that it has sent to and received
/// from the living. When two rounds running have the same tallies, and those
/// balance, no packet was travelling and no worker woke in between, so none
/// ever will. A worker that learns this sends kFinished, and it closes only
/// when it has everyone's, so that no one mistakes its leaving for a death.
class Departure {
 public:
  Departure(Core& core, size_t world_size);

  /// Blocks until every living worker is here and idle. Then throws a CommError
  /// if any worker is dead; throws a TimeoutError at `deadline`.
  void wait(Clock::time_point deadline);

  /// A received packet counts only once its effects are visible to `wait`.
  void count_sent(int peer);
  void count_received(int peer);

  void on_packet(int peer, const Packet& packet);
  void on_death(int peer, const std::string& notice);

  /// Makes a thread in `wait` throw.
  void stop(const std::string& notice);

 private:
  struct Tally {
    int64_t sent = 0;
    int64_t received = 0;
    std::vector<int> dead;

    auto fields() { return std::tie(sent, received, dead); }
    bool operator==(const Tally&) const = default;
  };
  using Round = std::map<int, Tally>;

  struct Peer {
    int64_t sent = 0;
    int64_t received = 0;
    bool finished = false;
    std::optional<std::string> death;
  };

  Tally tally();
  static bool balances(const Round& round);

  /// Waits until `heard` holds for every living worker.
  template <class Heard>
  void wait_for_all(Clock::time_point deadline, Heard heard);

  Core& core_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Peer> peers_;
  std::map<uint64_t, Round> rounds_;
  std::optional<std::string> stopped_;
  bool finished_ = false;  // Some worker has seen the last round.
};

}  // namespace costep::rpc::detail
