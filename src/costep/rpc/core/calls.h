#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "costep/detail/rpc/reference.h"
#include "costep/rpc/core/pool.h"
#include "costep/rpc/core/scope.h"
#include "costep/rpc/core/window.h"
#include "costep/rpc/transport/transport.h"

namespace costep::rpc::detail {

/// The lane in which the callee runs `function`.
Lane lane_of(std::string_view function, uint8_t depth);

/// The caller's side: sends requests and matches them with their answers.
class Calls {
 public:
  Calls(Core& core, size_t world_size, uint64_t window_bytes);

  /// Sends a request, after waiting for room if the callee is behind. Throws
  /// for the caller's mistakes; a failure of communication is in the outcome.
  /// With `result`, the callee keeps the result in that reference.
  std::shared_ptr<Outcome> start(const Destination& to, Message request,
                                 const std::shared_ptr<Reference>& result = {});

  /// The same if there is room now. Otherwise null, and `request` stays.
  std::shared_ptr<Outcome> try_start(const Destination& to, Message& request);

  /// `timeout`, checked, or else the default.
  Seconds limit(Destination::Timeout timeout) const;

  /// Waits until every call is answered or timed out; false at `deadline`.
  bool wait_idle(Clock::time_point deadline);

  void on_packet(int peer, Packet packet);
  void on_death(int peer, const std::exception_ptr& error);
  void on_tick();

  /// Fails the pending calls, and refuses new ones.
  void stop(const std::exception_ptr& error);

  int64_t pending() const;

 private:
  // A call that times out stays until its answer comes, to keep its pins.
  struct Call {
    int peer;
    std::string function;
    Seconds limit;
    Clock::time_point deadline;
    std::shared_ptr<Outcome> outcome;  // Null once timed out.
    std::shared_ptr<Reference> result;
    std::vector<std::shared_ptr<Reference>> pins;
    std::shared_ptr<Context> context;
  };

  std::shared_ptr<Outcome> launch(const Destination& to, Message& request,
                                  const std::shared_ptr<Reference>& result,
                                  bool may_wait);
  bool enlist(uint64_t id, Call call);
  std::optional<Call> take(uint64_t id);
  std::exception_ptr timeout_of(const Call& call, const char* symptom) const;

  Core& core_;
  Window window_;
  mutable std::mutex mutex_;
  std::condition_variable idle_;
  std::unordered_map<uint64_t, Call> calls_;
  int64_t awaited_ = 0;  // The calls that have an outcome.
  Clock::time_point earliest_ = Clock::time_point::max();
  std::vector<std::exception_ptr> unreachable_;  // By peer.
};

}  // namespace costep::rpc::detail
