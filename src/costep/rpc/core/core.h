#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>

#include "costep/rpc/autograd/contexts.h"
#include "costep/rpc/autograd/weights.h"
#include "costep/rpc/core/calls.h"
#include "costep/rpc/core/departure.h"
#include "costep/rpc/core/pool.h"
#include "costep/rpc/core/references.h"
#include "costep/rpc/core/spinner.h"
#include "costep/rpc/functions.h"
#include "costep/rpc/statistics.h"
#include "costep/rpc/transport/devices.h"

namespace costep::rpc::detail {

/// What a language binding adds to an agent.
struct Binding {
  /// Runs the main function of each thread of the pool.
  std::function<void(const Pool::Task&)> run_thread;

  /// Knows the language's exceptions.
  std::function<Failure(const std::exception_ptr&)> describe;

  /// Gives the exception that is being handled a form that can change threads.
  std::function<std::exception_ptr()> capture;
};

/// An id is unique in the job, and names the worker that made it.
inline constexpr int kSerialBits = 47;
inline constexpr int kMostWorkers = 1 << (63 - kSerialBits);
inline int maker_of(uint64_t id) { return static_cast<int>(id >> kSerialBits); }

/// The state of an agent. It joins the parts and routes packets to them, and
/// lives on, inert, while references or futures outlast the Agent.
///
/// The transport's thread does all the bookkeeping, and nothing else: it runs
/// no user's code and takes no GIL, so heartbeats, timeouts and answers never
/// wait.
class Core final : public std::enable_shared_from_this<Core>,
                   private Transport::Listener {
 public:
  Core(Mesh mesh, Functions functions, AgentOptions options, Binding binding);

  /// Starts to serve.
  void start(Agent& agent);

  /// See Agent::shutdown.
  void shutdown(bool graceful, Seconds timeout);

  /// Before the `shutdown` of a process that is about to end.
  void expect_exit() { transport_->expect_exit(); }

  /// After `shutdown`: waits for the running functions, and ends the threads.
  void join();

  /// Throws a UsageError after `shutdown`.
  void check_running() const;

  int rank() const { return rank_; }
  const std::vector<WorkerInfo>& workers() const { return workers_; }
  int rank_of(const Destination& to) const;
  /// "worker 'name' (rank 1)"
  std::string label(int rank) const;

  /// The first of `count` new ids.
  uint64_t new_id(uint64_t count = 1) { return last_id_.fetch_add(count) + 1; }

  void send(int peer, const Packet& packet);
  void broadcast(const Packet& packet);
  /// Sends a packet that is only a kind and an id.
  void signal(int peer, wire::Kind kind, uint64_t id) noexcept;
  /// Gives `peer` up because `witness` has.
  void expel(int peer, int witness);

  /// Lets go of `object` where its destructor may block or take the GIL.
  void dispose(std::shared_ptr<void> object);

  Failure describe(const std::exception_ptr& error) const;
  std::exception_ptr capture() const;
  Statistics statistics() const;

  Agent& agent() const { return *agent_; }
  const AgentOptions& options() const { return options_; }
  const Registry& functions() { return Registry::of(functions_); }
  Pool& pool() { return pool_; }
  Spinner& spinner() { return spinner_; }
  Calls& calls() { return calls_; }
  References& references() { return references_; }
  Contexts& contexts() { return contexts_; }
  Weights& weights() { return weights_; }

 private:
  void on_packet(int peer, Packet packet) override;
  void on_death(int peer, const std::string& cause) override;
  void on_tick() override;
  void stop();

  const int rank_;
  const std::vector<WorkerInfo> workers_;
  std::unordered_map<std::string, int> ranks_;
  const std::unique_ptr<Transport> transport_;
  const AgentOptions options_;
  const Devices devices_;
  const Binding binding_;
  Functions functions_;
  Agent* agent_ = nullptr;
  std::atomic<uint64_t> last_id_;
  std::atomic<bool> leaving_ = false;
  std::atomic<bool> stopped_ = false;
  std::mutex stop_mutex_;

  Spinner spinner_;
  Pool pool_;
  Calls calls_;
  References references_;
  Contexts contexts_{*this};
  Weights weights_;
  Departure departure_;
};

}  // namespace costep::rpc::detail
