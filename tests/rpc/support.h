#pragma once

#include <ATen/ops/arange.h>
#include <gmock/gmock.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <thread>

#include "costep/comm/bootstrap/store.h"
#include "costep/rpc/agent.h"
#include "costep/rpc/core/start.h"

namespace costep::rpc::test {

#ifdef __SANITIZE_ADDRESS__
// ZeroMQ's threads block SIGPIPE and may leave one pending. AddressSanitizer
// unblocks it as a thread exits.
inline const auto kFormerHandler = std::signal(SIGPIPE, SIG_IGN);
#endif

namespace wire = detail::wire;

using namespace std::chrono_literals;
using at::Tensor;
using ::testing::AllOf;
using ::testing::HasSubstr;

/// Matches a callable that throws an `Error` whose message has all `texts`.
template <class Error, class... Texts>
auto fails_with(const Texts&... texts) {
  return ::testing::ThrowsMessage<Error>(AllOf(HasSubstr(texts)...));
}

/// Whether `condition` comes true before a generous limit.
template <class Condition>
bool eventually(Condition condition) {
  const auto limit = std::chrono::steady_clock::now() + 60s;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > limit) {
      return false;
    }
    std::this_thread::sleep_for(1ms);
  }
  return true;
}

/// Holds threads back until it is opened.
class Latch {
 public:
  void open() {
    open_ = true;
    open_.notify_all();
  }
  void pass() {
    ++arrivals;
    open_.wait(false);
  }

  std::atomic<int> arrivals = 0;

 private:
  std::atomic<bool> open_ = false;
};

/// A float tensor of distinct values.
inline Tensor distinct(at::IntArrayRef sizes) {
  return at::arange(c10::multiply_integers(sizes), at::kFloat).reshape(sizes);
}

/// Runs `action(rank)` for every rank at once.
template <class Action>
void on_threads(int size, Action action) {
  std::vector<std::jthread> threads;
  threads.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    threads.emplace_back(action, rank);
  }
}

/// Agents in this process that the test's thread drives.
class Job {
 public:
  /// They connect over ipc, as processes do.
  Job(int size, const Functions& functions, const AgentOptions& options = {})
      : agents_(size) {
    const auto store = costep::detail::Store::in_memory();
    on_threads(size, [&](int rank) {
      agents_[rank] = std::make_unique<Agent>(
          detail::join_job("", functions, options,
                           costep::detail::Rendezvous{store, rank, size}));
    });
  }

  explicit Job(std::vector<std::unique_ptr<Agent>> agents)
      : agents_(std::move(agents)) {}

  Agent& operator[](int rank) const { return *agents_[rank]; }
  int size() const { return std::ssize(agents_); }

  /// Whether every worker comes to hold nothing.
  bool drains() const {
    return eventually([&] {
      return std::ranges::all_of(agents_, [](const auto& agent) {
        return agent->statistics() == Statistics{};
      });
    });
  }

  void shutdown() const {
    on_threads(size(),
               [&](int rank) { EXPECT_NO_THROW(agents_[rank]->shutdown()); });
  }

 private:
  std::vector<std::unique_ptr<Agent>> agents_;
};

}  // namespace costep::rpc::test
