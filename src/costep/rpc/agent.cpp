#include "costep/rpc/agent.h"

#include <thread>

#include "costep/rpc/core/start.h"

namespace costep::rpc {

using costep::detail::Rendezvous;
using costep::detail::Store;

detail::Core& detail::core_of(const Agent& agent) { return *agent.core_; }

std::shared_ptr<detail::Reference> detail::own(Core& core,
                                               std::shared_ptr<Value> value) {
  core.check_running();
  return core.references().own(std::move(value));
}

std::shared_ptr<detail::Outcome> detail::call(Core& core, const Destination& to,
                                              Message request) {
  return core.calls().start(to, std::move(request));
}

std::shared_ptr<detail::Reference> detail::call_remote(Core& core,
                                                       const Destination& to,
                                                       Message request) {
  auto result = core.references().promise(core.rank_of(to));
  core.calls().start(to, std::move(request), result);
  return result;
}

Agent::Agent(const std::string& name, Functions functions,
             const AgentOptions& options)
    : Agent(detail::join_job(name, std::move(functions), options, {})) {}

Agent::Agent(const std::string& name, Functions functions,
             const c10::intrusive_ptr<c10d::Store>& store, int rank,
             int world_size, const AgentOptions& options)
    : Agent(detail::join_job(name, std::move(functions), options,
                             Rendezvous{Store(store), rank, world_size})) {}

Agent::Agent(std::shared_ptr<detail::Core> core) : core_(std::move(core)) {
  core_->start(*this);
}

Agent::~Agent() {
  core_->shutdown(/*graceful=*/false, {});
  core_->join();
}

void Agent::shutdown(bool graceful, Seconds timeout) {
  core_->shutdown(graceful, timeout);
}

const WorkerInfo& Agent::worker_info() const {
  return workers()[core_->rank()];
}

const WorkerInfo& Agent::worker_info(const Destination& worker) const {
  return workers()[core_->rank_of(worker)];
}

const std::vector<WorkerInfo>& Agent::workers() const {
  return core_->workers();
}

Statistics Agent::statistics() const { return core_->statistics(); }

void spawn(int world_size, const Functions& functions,
           const std::function<void(Agent&)>& main,
           const AgentOptions& options) {
  if (world_size < 1) {
    detail::refuse("world_size must be at least 1, but is ", world_size);
  }
  const auto hub = detail::make_hub();
  const Store store = Store::in_memory();
  std::mutex mutex;
  std::exception_ptr first_error;
  const auto run = [&](int rank) {
    // Outlives the handler, so that a cause is recorded before its effects.
    std::optional<Agent> agent;
    try {
      agent.emplace(detail::join_job("", functions, options,
                                     Rendezvous{store, rank, world_size}, {},
                                     hub));
      main(*agent);
      agent->shutdown();
    } catch (...) {
      const std::lock_guard lock(mutex);
      if (!first_error) {
        first_error = std::current_exception();
      }
    }
  };
  {
    std::vector<std::jthread> threads;
    threads.reserve(world_size);
    for (int rank = 0; rank < world_size; ++rank) {
      threads.emplace_back(run, rank);
    }
  }
  if (first_error) {
    std::rethrow_exception(first_error);
  }
}

bool is_available() { return detail::has_transport(); }

}  // namespace costep::rpc
