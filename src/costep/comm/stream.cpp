#include "costep/comm/stream.h"

#include <c10/util/hash.h>

#include <deque>

#include "costep/comm/group_state.h"
#include "costep/comm/operands.h"

namespace costep::detail {

struct AverageStream::State {
  std::vector<at::Tensor> tensors;

  std::mutex mutex;
  std::condition_variable changed;
  std::size_t released = 0;

  std::deque<Completion> arrivals;  // of all tensors but the last

  /// This rank's own work has no deadline, but the group may fail meanwhile.
  void await_release(GroupState& group, const Call& call, std::size_t index) {
    std::unique_lock lock(mutex);
    for (Deadline polls({}, *call.interrupt); !changed.wait_for(
             lock, Deadline::kSlice, [&] { return released > index; });) {
      group.check(Op::kAllReduce);
      call.slow->restart();
      polls.expired();
    }
  }

  void run(GroupState& group) {
    Signature signature{Op::kAllReduce, tensors[0].scalar_type(),
                        ReduceOp::kAvg};
    Feed feed;
    std::int64_t bytes = 0;
    for (const at::Tensor& tensor : tensors) {
      feed.items.push_back({piece_of(tensor), tensor.scalar_type()});
      signature.layout =
          c10::get_hash(signature.layout, tensor.numel(), tensor.scalar_type());
      bytes += feed.items.back().data.bytes;
    }
    feed.await = [&](Call& call, std::size_t index) {
      await_release(group, call, index);
    };
    feed.finish = [&](std::size_t index) {
      if (index < arrivals.size()) {
        arrivals[index].call = group.collectives.load();
        arrivals[index].finish(nullptr);
      }
    };
    group.run(signature, bytes, [&](Backend& backend, Call& call) {
      backend.all_reduce_fed(call, feed);
    });
  }
};

AverageStream::AverageStream(const Group& group,
                             std::vector<at::Tensor> tensors)
    : state_(std::make_shared<State>()) {
  state_->tensors = std::move(tensors);
  while (state_->arrivals.size() + 1 < state_->tensors.size()) {
    state_->arrivals.emplace_back(state_of(group).options.interrupt).meter =
        state_of(group).meter;
  }
  work_ = group.async(
      [state = state_](const Group& own) { state->run(state_of(own)); });
  work_.then([state = state_](const std::exception_ptr& error) {
    for (Completion& arrival : state->arrivals) {
      if (!arrival.done()) {
        arrival.finish(error);
      }
    }
  });
}

void AverageStream::release() {
  {
    const std::lock_guard lock(state_->mutex);
    ++state_->released;
  }
  state_->changed.notify_one();
}

void AverageStream::await(std::size_t index) const {
  if (index < state_->arrivals.size()) {
    state_->arrivals[index].wait({});
  } else {
    work_.wait();
  }
}

}  // namespace costep::detail
