#include "costep/rpc/core/core.h"

#include "costep/rpc/core/builtins.h"
#include "costep/rpc/core/serve.h"

namespace costep::rpc::detail {
namespace {

using wire::Kind;

thread_local bool on_transport_thread = false;

bool is_departure(Kind kind) {
  return kind == Kind::kTally || kind == Kind::kFinished;
}

}  // namespace

Core::Core(Mesh mesh, Functions functions, AgentOptions options,
           Binding binding)
    : rank_(mesh.rank),
      workers_(std::move(mesh.workers)),
      transport_(std::move(mesh.transport)),
      options_(std::move(options)),
      devices_(options_, workers_),
      binding_(std::move(binding)),
      functions_(std::move(functions)),
      last_id_(static_cast<uint64_t>(rank_) << kSerialBits),
      pool_(options_.num_worker_threads, binding_.run_thread),
      calls_(*this, workers_.size(), options_.max_queued_bytes),
      references_(*this, workers_.size()),
      departure_(*this, workers_.size()) {
  for (const auto& [name, rank] : workers_) {
    ranks_.emplace(name, rank);
  }
  add_builtins(functions_);
}

void Core::start(Agent& agent) {
  agent_ = &agent;
  transport_->start(*this);
}

void Core::shutdown(bool graceful, Seconds timeout) {
  if (graceful && pool_.runs_this_thread()) {
    refuse(
        "a graceful shutdown waits for every call, so a called function or a "
        "callback cannot start one");
  }
  const auto deadline = after(calls_.limit(timeout));
  if (!graceful || stopped_) {
    stop();
    return;
  }
  if (leaving_.exchange(true)) {
    refuse("another thread is already shutting this agent down");
  }
  try {
    departure_.wait(deadline);
  } catch (...) {
    stop();
    throw;
  }
  stop();
}

void Core::stop() {
  const std::lock_guard lock(stop_mutex_);
  if (stopped_.exchange(true)) {
    return;
  }
  transport_->close();
  const std::string notice =
      "the RPC agent of " + label(rank_) + " has shut down";
  const auto error = std::make_exception_ptr(CommError(notice));
  calls_.stop(error);
  references_.stop(error);
  contexts_.stop();
  departure_.stop(notice);
}

void Core::join() {
  pool_.join();
  functions_ = {};  // They may hold references, which hold this.
}

void Core::check_running() const {
  if (stopped_) {
    refuse("the RPC agent of ", label(rank_), " has shut down");
  }
}

int Core::rank_of(const Destination& to) const {
  if (const int* rank = std::get_if<int>(&to.worker)) {
    if (*rank < 0 || *rank >= std::ssize(workers_)) {
      refuse("no worker has rank ", *rank, ": the job has ", workers_.size());
    }
    return *rank;
  }
  const auto& name = std::get<std::string>(to.worker);
  const auto found = ranks_.find(name);
  if (found == ranks_.end()) {
    std::string known;
    for (const auto& [other, rank] : workers_) {
      known += rank < 8    ? (rank == 0 ? " '" : ", '") + other + "'"
               : rank == 8 ? ", ..."
                           : "";
    }
    refuse("no worker is named '", name, "'; the job has", known);
  }
  return found->second;
}

std::string Core::label(int rank) const {
  return c10::str("worker '", workers_[rank].name, "' (rank ", rank, ")");
}

void Core::send(int peer, const Packet& packet) {
  const std::optional<Packet> staged = devices_.stage(peer, packet);
  transport_->send(peer, staged ? *staged : packet);
  if (!is_departure(packet.header.kind)) {
    departure_.count_sent(peer);
  }
}

void Core::broadcast(const Packet& packet) {
  for (const WorkerInfo& worker : workers_) {
    send(worker.id, packet);
  }
}

void Core::signal(int peer, Kind kind, uint64_t id) noexcept {
  try {
    send(peer, {{.kind = kind, .id = id}});
  } catch (const UsageError&) {  // NOLINT(bugprone-empty-catch)
    // A forked child is dropping its copy of something that the parent holds.
  }
}

void Core::expel(int peer, int witness) {
  wire::require(peer >= 0 && peer < std::ssize(workers_), "an unknown rank");
  transport_->expel(peer, "has died or is cut off, says " + label(witness));
}

void Core::dispose(std::shared_ptr<void> object) {
  if (object && on_transport_thread) {
    pool_.post({Lane::kCallback, 0}, [object = std::move(object)] {});
  }
}

Failure Core::describe(const std::exception_ptr& error) const {
  return binding_.describe ? binding_.describe(error) : detail::describe(error);
}

std::exception_ptr Core::capture() const {
  return binding_.capture ? binding_.capture() : std::current_exception();
}

Statistics Core::statistics() const {
  return {.owned_references = references_.owned(),
          .borrowed_references = references_.borrowed(),
          .contexts = contexts_.live(),
          .pending_calls = calls_.pending()};
}

void Core::on_packet(int peer, Packet packet) {
  on_transport_thread = true;
  const Kind kind = packet.header.kind;
  if (is_departure(kind)) {
    departure_.on_packet(peer, packet);
    return;
  }
  for (const wire::Reference& reference : packet.references) {
    wire::require(reference.owner < workers_.size(), "an unknown owner");
  }
  devices_.land(peer, packet);
  if (kind == Kind::kRequest) {
    serve(*this, peer, std::move(packet));
  } else if (kind <= Kind::kCredit) {
    calls_.on_packet(peer, std::move(packet));
  } else if (kind <= Kind::kSettled) {
    references_.on_packet(peer, packet);
  } else {
    contexts_.on_packet(peer, packet);
  }
  departure_.count_received(peer);
}

void Core::on_death(int peer, const std::string& cause) {
  on_transport_thread = true;
  const std::string notice = label(peer) + " " + cause;
  const auto error = std::make_exception_ptr(CommError(notice));
  calls_.on_death(peer, error);
  references_.on_death(peer, error);
  contexts_.on_death(peer);
  departure_.on_death(peer, notice);
}

void Core::on_tick() {
  on_transport_thread = true;
  calls_.on_tick();
  pool_.relieve();
}

}  // namespace costep::rpc::detail
