#pragma once

#include <c10/util/intrusive_ptr.h>

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "costep/rpc/functions.h"
#include "costep/rpc/future.h"
#include "costep/rpc/options.h"
#include "costep/rpc/rref.h"
#include "costep/rpc/statistics.h"

namespace c10d {
class Store;
}

namespace costep::rpc {

/// One worker of an RPC job: it serves its functions and calls the others'. Any
/// thread may use it, and a process may have several.
///
///     rpc::Functions functions;
///     functions.add("add", [](at::Tensor a, double b) { return a + b; });
///     rpc::Agent agent("trainer", functions);
///     auto sum = agent.rpc_sync<at::Tensor>("server", "add", x, 1.0);
///     agent.shutdown();
///
/// A call copies its arguments before it returns, and runs in the caller's grad
/// mode. It throws RemoteError if the function throws, TimeoutError if no
/// answer comes in time, and CommError if the callee is dead.
class Agent {
 public:
  /// Joins the job that costep-run, torchrun, Slurm or mpirun started, and
  /// returns once it is connected to every worker. An empty `name` stands for
  /// "worker" and the rank.
  Agent(const std::string& name, Functions functions,
        const AgentOptions& options = {});

  /// Joins the `world_size` workers that meet at `store`.
  Agent(const std::string& name, Functions functions,
        const c10::intrusive_ptr<c10d::Store>& store, int rank, int world_size,
        const AgentOptions& options = {});

  /// For the bindings.
  explicit Agent(std::shared_ptr<detail::Core> core);

  Agent(const Agent&) = delete;
  Agent& operator=(const Agent&) = delete;

  /// Leaves at once, if `shutdown` was not called, and then waits for the
  /// functions that are running here.
  ~Agent();

  /// If `graceful`, serves until every living worker has called this and no
  /// call is in flight anywhere, then throws a CommError if some worker died.
  /// Otherwise leaves at once, which the others take for a death. A `timeout`
  /// of zero means none.
  void shutdown(bool graceful = true, Seconds timeout = {});

  /// This worker's rank, and the number of workers.
  int rank() const { return worker_info().id; }
  int size() const { return static_cast<int>(workers().size()); }

  /// The name and rank of this worker, of another, and of all in rank order.
  const WorkerInfo& worker_info() const;
  const WorkerInfo& worker_info(const Destination& worker) const;
  const std::vector<WorkerInfo>& workers() const;

  /// Counts what this worker holds.
  Statistics statistics() const;

  /// Calls `function` on a worker, which may be this one, and waits. Name the
  /// `Result` to get it: by default it is dropped.
  template <class Result = void, class... Args>
  Result rpc_sync(const Destination& to, std::string_view function,
                  const Args&... args) const {
    return rpc_async<Result>(to, function, args...).wait();
  }

  /// Starts a call. It blocks only while the callee's queue is full.
  template <class Result = void, class... Args>
  Future<Result> rpc_async(const Destination& to, std::string_view function,
                           const Args&... args) const {
    return Future<Result>(
        detail::call(*core_, to, detail::pack_all(function, args...)));
  }

  /// Starts a call whose result stays on the callee. An error, or the timeout,
  /// is thrown when the reference is read.
  template <class Result, class... Args>
  RRef<Result> remote(const Destination& to, std::string_view function,
                      const Args&... args) const {
    return RRef<Result>(
        detail::call_remote(*core_, to, detail::pack_all(function, args...)));
  }

 private:
  friend detail::Core& detail::core_of(const Agent& agent);

  std::shared_ptr<detail::Core> core_;
};

/// Runs `main` on `world_size` threads, each with an agent named "worker0",
/// "worker1" and so on, which serves on until every `main` has returned.
/// Rethrows the first exception.
void spawn(int world_size, const Functions& functions,
           const std::function<void(Agent&)>& main,
           const AgentOptions& options = {});

/// Whether this build has RPC, which needs ZeroMQ.
bool is_available();

}  // namespace costep::rpc
