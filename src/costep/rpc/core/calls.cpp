#include "costep/rpc/core/calls.h"

#include "costep/rpc/core/builtins.h"
#include "costep/rpc/core/core.h"

namespace costep::rpc::detail {
namespace {

// About what a request takes in the callee's queue.
uint64_t weight_of(const Message& request) {
  constexpr uint64_t kBookkeeping = 1024;
  uint64_t bytes = kBookkeeping + request.body.size();
  for (const at::Tensor& tensor : request.tensors) {
    bytes += kBookkeeping;
    if (tensor.is_sparse()) {
      bytes += tensor._indices().nbytes() + tensor._values().nbytes();
    } else if (tensor.layout() == at::kStrided) {
      bytes += tensor.numel() * tensor.itemsize();
    } else if (!tensor.is_mkldnn()) {
      bytes += 2 * tensor.values().nbytes();
    }
  }
  return bytes;
}

std::exception_ptr remote_error(const Message& answer) {
  Unpacker in(answer);
  const auto next = [&] { return std::string(in.text()); };
  return std::make_exception_ptr(
      RemoteError({next(), next(), next(), next(), next()}));
}

}  // namespace

Lane lane_of(std::string_view function, uint8_t depth) {
  return {is_builtin(function) ? Lane::kBuiltin : Lane::kUser, depth};
}

Calls::Calls(Core& core, size_t world_size, uint64_t window_bytes)
    : core_(core), window_(window_bytes), unreachable_(world_size) {}

Seconds Calls::limit(Destination::Timeout timeout) const {
  if (timeout && !(timeout->count() >= 0)) {
    refuse("a timeout must be 0, for none, or more, but is ", timeout->count());
  }
  return timeout.value_or(core_.options().rpc_timeout);
}

std::shared_ptr<Outcome> Calls::start(
    const Destination& to, Message request,
    const std::shared_ptr<Reference>& result) {
  return launch(to, request, result, /*may_wait=*/true);
}

std::shared_ptr<Outcome> Calls::try_start(const Destination& to,
                                          Message& request) {
  return launch(to, request, {}, /*may_wait=*/false);
}

std::shared_ptr<Outcome> Calls::launch(const Destination& to, Message& request,
                                       const std::shared_ptr<Reference>& result,
                                       bool may_wait) {
  const int peer = core_.rank_of(to);
  core_.check_running();
  const Scope scope = Scope::current();
  auto outcome = std::make_shared<Outcome>(core_.shared_from_this());
  Call call{.peer = peer,
            .function = std::string(Unpacker(request).text()),
            .limit = limit(to.timeout),
            .deadline = after(limit(to.timeout)),
            .outcome = outcome,
            .result = result,
            .context = scope.context};
  if (result) {
    result->creation_ = outcome;
  }

  const uint16_t lane = lane_of(call.function, scope.depth).key();
  const auto credit =
      window_.enter(peer, lane, weight_of(request),
                    may_wait ? call.deadline : Clock::time_point::min(),
                    core_.options().interrupt);
  if (!credit) {
    outcome->fail(timeout_of(call, "its queue stayed full"));
    outcome->set_unread(may_wait);
    return may_wait ? outcome : nullptr;
  }
  // The library reads the first error of its own calls, which is the cause.
  outcome->set_unread(!is_builtin(call.function));
  Packet packet{{.kind = wire::Kind::kRequest,
                 .grad_enabled = scope.grad_enabled,
                 .depth = scope.depth,
                 .id = core_.new_id(),
                 .creates = result ? result->id() : 0,
                 .credit = *credit},
                std::move(request.body),
                std::move(request.tensors)};
  try {
    core_.contexts().on_send(scope.context, peer, packet);
    packet.references =
        core_.references().lend(peer, request.references, &call.pins);
    if (enlist(packet.header.id, std::move(call))) {
      core_.send(peer, packet);
    }
  } catch (...) {
    take(packet.header.id);
    core_.references().retract(peer, packet.references);
    window_.credit(peer, lane, *credit);
    throw;
  }
  return outcome;
}

bool Calls::enlist(uint64_t id, Call call) {
  std::unique_lock lock(mutex_);
  if (const std::exception_ptr error = unreachable_[call.peer]) {
    lock.unlock();
    call.outcome->fail(error);
    return false;
  }
  ++awaited_;
  earliest_ = std::min(earliest_, call.deadline);
  calls_.emplace(id, std::move(call));
  return true;
}

std::optional<Calls::Call> Calls::take(uint64_t id) {
  const std::lock_guard lock(mutex_);
  auto entry = calls_.extract(id);
  if (!entry) {
    return std::nullopt;
  }
  if (entry.mapped().outcome && --awaited_ == 0) {
    idle_.notify_all();
  }
  return std::move(entry.mapped());
}

void Calls::on_packet(int peer, Packet packet) {
  const wire::Header& header = packet.header;
  if (header.kind == wire::Kind::kCredit) {
    window_.credit(peer, header.id, header.credit);
    return;
  }
  core_.contexts().on_receive(peer, packet);
  Message answer{std::move(packet.body), std::move(packet.tensors),
                 core_.references().accept(peer, packet.references)};
  const std::optional<Call> call = take(header.id);
  if (call && call->result) {
    call->result->confirmed_ = true;
  }
  if (!call || !call->outcome) {
    return;
  }
  if (!packet.fault.empty()) {
    call->outcome->fail(std::make_exception_ptr(
        CommError("cannot receive a call's result: " + packet.fault)));
  } else if (header.kind == wire::Kind::kFailure) {
    call->outcome->fail(remote_error(answer));
  } else {
    call->outcome->succeed(std::move(answer));
  }
}

void Calls::on_death(int peer, const std::exception_ptr& error) {
  std::vector<uint64_t> lost;
  {
    const std::lock_guard lock(mutex_);
    if (!unreachable_[peer]) {
      unreachable_[peer] = error;
    }
    for (const auto& [id, call] : calls_) {
      if (call.peer == peer) {
        lost.push_back(id);
      }
    }
  }
  window_.open(peer);
  for (const uint64_t id : lost) {
    if (const auto call = take(id); call && call->outcome) {
      call->outcome->fail(error);
    }
  }
}

void Calls::stop(const std::exception_ptr& error) {
  {
    // To shut down is to give up the pending calls.
    const std::lock_guard lock(mutex_);
    for (const auto& [id, call] : calls_) {
      if (call.outcome) {
        call.outcome->set_unread(false);
      }
    }
  }
  for (int peer = 0; peer < std::ssize(unreachable_); ++peer) {
    on_death(peer, error);
  }
}

std::exception_ptr Calls::timeout_of(const Call& call,
                                     const char* symptom) const {
  const std::string what = call.function == kPython  ? "a call"
                           : call.function == kFetch ? "to_here()"
                                                     : call.function;
  return std::make_exception_ptr(TimeoutError(c10::str(
      "RPC timeout: ", call.result ? "remote() of " : "", what, " on ",
      core_.label(call.peer), " timed out after ", call.limit.count(), " s: ",
      symptom, "; the call's timeout, or rpc_timeout, sets the limit")));
}

void Calls::on_tick() {
  std::vector<std::pair<std::shared_ptr<Outcome>, std::exception_ptr>> late;
  {
    const std::lock_guard lock(mutex_);
    const auto now = Clock::now();
    if (now < earliest_) {
      return;
    }
    earliest_ = Clock::time_point::max();
    for (auto& [id, call] : calls_) {
      if (call.outcome && call.deadline <= now) {
        late.emplace_back(std::move(call.outcome),
                          timeout_of(call, "no answer came"));
        --awaited_;
      } else if (call.outcome) {
        earliest_ = std::min(earliest_, call.deadline);
      }
    }
  }
  for (const auto& [outcome, error] : late) {
    outcome->fail(error);
  }
  idle_.notify_all();
}

bool Calls::wait_idle(Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  return wait_until(idle_, lock, deadline, &core_.options().interrupt,
                    [&] { return awaited_ == 0; });
}

int64_t Calls::pending() const {
  const std::lock_guard lock(mutex_);
  return std::ssize(calls_);
}

}  // namespace costep::rpc::detail
