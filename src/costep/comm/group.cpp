// Group's properties, jobs, messages and arena.

#include "costep/comm/group.h"

#include <ATen/ThreadLocalState.h>

#include "costep/base/torch_private.h"
#include "costep/comm/group_state.h"
#include "costep/comm/operands.h"
#include "costep/comm/profiler_range.h"

namespace costep {

using detail::Completion;
using detail::Op;

detail::GroupState& Group::state() const {
  if (!state_) {
    detail::refuse(
        "this rank is not a member of the group; check is_member() first");
  }
  return *state_;
}

detail::GroupState& detail::state_of(const Group& group) {
  return group.state();
}

int Group::rank() const { return state().rank; }
int Group::size() const { return state().size; }
std::string_view Group::backend() const { return state().backend->name(); }
bool Group::shares_memory() const { return backend() == "local"; }

Counters Group::counters() const {
  const detail::Meter& meter = *state().meter;
  return {meter.calls, meter.bytes, detail::Clock::duration(meter.waited)};
}

std::chrono::milliseconds Group::timeout() const { return state().timeout; }

void Group::set_timeout(std::chrono::milliseconds timeout) const {
  if (timeout.count() < 0) {
    detail::refuse("a timeout cannot be negative, but is ", timeout.count(),
                   " ms");
  }
  state().timeout = timeout;
}

void Group::abort(const std::string& reason) const {
  state().fail(c10::str("rank ", rank(), " aborted the group: ", reason));
}

Work Group::async(std::function<void(const Group&)> calls,
                  at::TensorList tensors) const {
  detail::Detour detour(state().side_streams, tensors);
  // NCCL needs ranks to launch in one order, whatever the communicator.
  const bool at_once = detour.uses_gpu() && state_->direct() != nullptr;
  auto completion = std::make_shared<Completion>(state_->options.interrupt);
  completion->meter = state_->meter;
  // Only a profiler needs the caller's thread-local state, which is slow to
  // copy.
  std::shared_ptr<at::ThreadLocalState> caller;
  if (at::hasCallbacks()) {
    caller = std::make_shared<at::ThreadLocalState>();
  }
  auto job = [group = *this, completion, caller, detour = std::move(detour),
              calls = std::move(calls)]() mutable {
    const detail::Meter::Hold in_background;
    std::exception_ptr error;
    c10::OptionalStreamGuard on_side;  // callbacks run there too
    try {
      std::optional<at::ThreadLocalStateGuard> guard;
      if (caller) {
        guard.emplace(*caller);
      }
      if (auto end = detour.run(on_side, [&] { calls(group); })) {
        completion->join = [end = std::move(end)] { end->join(); };
      }
    } catch (const CommError& failure) {
      error = std::current_exception();
      group.state_->fail(failure.what());
    } catch (...) {
      // Nobody may ever wait for this Work, and the peers are waiting now.
      error =
          group.state_->fail("an asynchronous call", std::current_exception());
    }
    calls = nullptr;
    caller = nullptr;
    completion->call = group.state_->collectives.load();
    std::exchange(completion, nullptr)->finish(error);
  };
  if (state_->sequencer->held_here()) {
    job();  // a callback may wait for it, and would otherwise wait for itself
  } else if (at_once) {
    state_->in_turn(job);
  } else {
    // The callback of an earlier job may wait for this one.
    completion->make_way = [sequencer = state_->sequencer] {
      sequencer->pass();
    };
    state_->sequencer->enqueue(std::move(job));
  }
  return Work(completion);
}

Work Group::transfer(bool sending, const at::Tensor& tensor, int peer,
                     int tag) const {
  const Op op = sending ? Op::kSend : Op::kRecv;
  const detail::ProfilerRange range(op);
  detail::Operands operands(state(), op);
  const bool anyone = !sending && peer == kAnySource && size() > 1;
  if (!anyone && (peer < 0 || peer >= size() || peer == rank())) {
    operands.refuse("the peer of rank ", rank(), " must be another of the ",
                    size(), " ranks, but is ", peer);
  }
  if (tag < 0 || tag > detail::kMaxTag) {
    operands.refuse("a tag must be from 0 to ", detail::kMaxTag, ", but is ",
                    tag);
  }
  const detail::Piece piece =
      sending ? operands.input(tensor) : operands.output(tensor);
  state_->check(op);

  const auto slow = std::make_shared<detail::SlowWait>(
      *state_,
      [sending, peer, tag] {
        return detail::Transfer{.sending = sending, .peer = peer, .tag = tag}
            .describe();
      },
      0, peer);
  auto completion = std::make_shared<Completion>(
      [slow, interrupt = state_->options.interrupt] {
        slow->tick();
        if (interrupt) {
          interrupt();
        }
      });
  completion->meter = state_->meter;
  completion->is_message = true;
  detail::Transfer transfer{sending, piece, tensor.scalar_type(),
                            peer,    tag,   timeout()};
  transfer.done = [group = state_, completion, slow,
                   operands = std::optional(std::move(operands)),
                   start = detail::Clock::now()](std::exception_ptr error,
                                                 int source) mutable {
    slow->end();
    const Op kind = operands->signature.op;
    c10::OptionalStreamGuard on_stream;  // callbacks run there too
    try {
      if (!error && operands->stream) {
        on_stream.reset_stream(*operands->stream);
      }
      if (!error) {
        operands->finish();
        group->meter->count(operands->input_bytes,
                            detail::Clock::now() - start);
      }
      if (!error && operands->stream) {
        completion->join = [end = std::make_shared<detail::Mark>(
                                *operands->stream)] { end->join(); };
      }
    } catch (...) {
      error = std::current_exception();
    }
    operands.reset();
    std::exchange(completion, nullptr)
        ->finish(error ? group->fail(name_of(kind), error) : nullptr,
                 kind == Op::kRecv ? source : -1);
  };
  state_->backend->start(std::move(transfer), *completion);
  return Work(completion);
}

Work Group::isend(const at::Tensor& tensor, int destination, int tag) const {
  return transfer(true, tensor, destination, tag);
}

Work Group::irecv(const at::Tensor& tensor, int source, int tag) const {
  return transfer(false, tensor, source, tag);
}

void Group::send(const at::Tensor& tensor, int destination, int tag) const {
  isend(tensor, destination, tag).wait();
}

int Group::recv(const at::Tensor& tensor, int source, int tag) const {
  const Work work = irecv(tensor, source, tag);
  work.wait();
  return work.source();
}

SharedBlock Group::allocate(std::int64_t bytes) const {
  constexpr std::int64_t kLargest = std::int64_t{1} << 48;
  if (bytes < 0 || bytes > kLargest) {
    detail::refuse("allocate: cannot allocate ", bytes, " bytes");
  }
  detail::Allocation memory;
  state().run({.op = Op::kAllocate}, 0,
              [&](detail::Backend& backend, detail::Call& call) {
                memory = backend.allocate(call, bytes);
              });
  if (!memory.data) {
    const at::Tensor own = detail::scratch(bytes).zero_();
    memory = {{static_cast<std::byte*>(own.data_ptr()), [own](std::byte*) {}},
              {0}};
  }
  return {std::move(memory.data), bytes, std::move(memory.copies)};
}

at::Tensor Group::zeros(at::IntArrayRef sizes, at::ScalarType dtype) const {
  torch_private::check_size_nonnegative(sizes);
  const auto bytes = torch_private::computeStorageNbytesContiguous(
      sizes, c10::elementSize(dtype));
  return allocate(static_cast<std::int64_t>(bytes)).tensor(0, sizes, dtype);
}

}  // namespace costep
