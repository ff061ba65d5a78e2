#pragma once

#include <condition_variable>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <utility>

#include "costep/rpc/core/wait.h"

namespace costep::rpc::detail {

/// Flow control: bounds the bytes of requests that a callee has not started.
///
/// Each time a quarter of the window has been sent, the next request asks for
/// that credit, and the callee returns it when that request starts. Each lane
/// of the callee has its own window, and replies have none, so a full window
/// never holds up what would drain it.
class Window {
 public:
  explicit Window(uint64_t bytes) : bytes_(bytes) {}

  /// Waits for room, then counts `bytes` as sent, however many they are.
  /// Returns the credit to ask for, or nothing at `deadline`.
  std::optional<uint64_t> enter(int peer, uint16_t lane, uint64_t bytes,
                                Clock::time_point deadline,
                                const Interrupt& interrupt);

  void credit(int peer, uint16_t lane, uint64_t bytes);

  /// No one waits for `peer` any more.
  void open(int peer);

 private:
  struct Account {
    uint64_t owed = 0;
    uint64_t unbilled = 0;  // The part of `owed` that is not yet asked for.
  };

  const uint64_t bytes_;
  std::mutex mutex_;
  std::condition_variable room_;
  std::map<std::pair<int, uint16_t>, Account> accounts_;
  std::set<int> open_;
};

}  // namespace costep::rpc::detail
