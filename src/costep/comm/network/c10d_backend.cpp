#include "costep/comm/network/c10d_backend.h"

#include <thread>

#include "costep/comm/network/duplex.h"
#include "costep/comm/network/messages.h"
#include "costep/comm/network/pipeline.h"
#include "costep/comm/network/row.h"

namespace costep::detail {
namespace {

/// Bounds the memory in which a reduce-scatter collects the ranks' parts.
constexpr std::int64_t kCollectBytes = 64 << 20;

/// Brings back what was written to reachable(tensor).
void fetch(const at::Tensor& tensor, const at::Tensor& reached) {
  if (!tensor.is_same(reached)) {
    tensor.copy_(reached);
  }
}

/// The future of `work`, if its back end has futures.
c10::intrusive_ptr<c10::ivalue::Future> future_of(c10d::Work& work) {
  try {
    return work.getFuture();
  } catch (const c10::Error&) {
    return nullptr;
  }
}

template <class Action>
auto as_comm_error(const Action& action) {
  try {
    return action();
  } catch (const std::exception& error) {
    throw failure_of(error);
  }
}

/// The limit that c10d gets: later than ours, whose message is the clearer.
std::chrono::milliseconds limit_of(const Call& call) {
  return c10d_timeout(call.timeout) + std::chrono::seconds(1);
}

bool is_plain_sum(const Call& call) {
  const at::ScalarType dtype = call.signature.dtype;
  const kernels::Reduction reduction = call.reduction();
  return reduction.combine == kernels::Combine::kSum &&
         (!reduction.is_mean || call.group_size <= kernels::kMostExactTerms) &&
         (dtype == at::kFloat || dtype == at::kDouble || dtype == at::kInt ||
          dtype == at::kLong);
}

}  // namespace

CommError failure_of(const std::exception& error) {
  const auto* own = dynamic_cast<const c10::Error*>(&error);
  return CommError(
      c10::str("a peer has failed or cannot be reached: ",
               own != nullptr ? own->what_without_backtrace() : error.what()));
}

std::chrono::milliseconds c10d_timeout(std::chrono::milliseconds timeout) {
  constexpr std::chrono::milliseconds kLongest = std::chrono::days(24);
  return timeout.count() > 0 ? std::min(timeout, kLongest) : kLongest;
}

C10dBackend::C10dBackend(c10::intrusive_ptr<c10d::ProcessGroup> group,
                         bool own_gloo, std::optional<c10::Device> via)
    : group_(std::move(group)),
      rank_(group_->getRank()),
      size_(group_->getSize()),
      own_gloo_(own_gloo),
      via_(via) {}

void C10dBackend::check_time(const Call& call, Deadline& deadline) const {
  if (deadline.expired() || aborted_) {
    throw CommError(c10::str("waited ", deadline.seconds(), " s in ",
                             call.describe(),
                             " for the ranks across the network"));
  }
}

void C10dBackend::await(Call& call, c10::function_ref<bool()> has_ended) const {
  Deadline deadline = call.deadline();
  while (!has_ended()) {
    check_time(call, deadline);
  }
  call.waited += deadline.elapsed();
}

void C10dBackend::await(Call& call, Completion& exchange) {
  await(call, [&] { return exchange.wait(Deadline::kSlice); });
}

std::shared_ptr<Completion> C10dBackend::start_swap(const Call& call,
                                                    Pieces outputs,
                                                    Pieces inputs, int tag) {
  std::vector<at::Tensor> to;
  std::vector<at::Tensor> from;
  for (int peer = 0; peer < size_; ++peer) {
    to.push_back(tensor_of(outputs[peer]));
    from.push_back(tensor_of(inputs[peer]));
  }
  return as_comm_error(
      [&] { return swap_with_all(*group_, to, from, tag, limit_of(call)); });
}

std::shared_ptr<Completion> C10dBackend::start_notices(const Call& call,
                                                       Pieces outputs,
                                                       const Piece& input) {
  return start_swap(call, outputs, std::vector(size_, input), kNoticeTag);
}

template <class Options, class Launch>
void C10dBackend::run(Call& call, Options options, const Launch& launch) {
  options.timeout = limit_of(call);
  Deadline deadline = call.deadline();
  const c10::intrusive_ptr<c10d::Work> work = as_comm_error([&] {
    const auto lock = lock_to_launch(*group_);
    return launch(options);
  });
  if (!work) {
    return;
  }
  // c10d's own wait cannot be interrupted, and neither can a copy from a GPU,
  // whose future is done as soon as the work is enqueued.
  if (via_) {
    while (!as_comm_error([&] { return work->isCompleted(); })) {
      check_time(call, deadline);
      std::this_thread::sleep_for(std::chrono::microseconds(20));
    }
  } else if (const auto future = future_of(*work)) {
    const auto ended = std::make_shared<Completion>(nullptr);
    future->addCallback(
        [ended](c10::ivalue::Future&) { ended->finish(nullptr); });
    while (!ended->wait(Deadline::kSlice)) {
      check_time(call, deadline);
    }
  }
  as_comm_error([&] { return work->wait(); });
  call.waited += deadline.elapsed();
}

void C10dBackend::barrier(Call& call) {
  std::vector<at::Tensor> token{reachable(at::zeros({1}, at::kInt))};
  run(call, c10d::AllreduceOptions{},
      [&](const auto& options) { return group_->allreduce(token, options); });
}

void C10dBackend::broadcast(Call& call, const Piece& data, int root) {
  if (data.bytes > 0) {
    const at::Tensor own = tensor_of(data);
    std::vector<at::Tensor> tensors{reachable(own)};
    run(call, c10d::BroadcastOptions{.rootRank = root},
        [&](const auto& options) {
          return group_->broadcast(tensors, options);
        });
    if (rank_ != root) {
      fetch(own, tensors[0]);
    }
  }
}

Clock::duration C10dBackend::time_round_trip(Call& call) {
  const at::Tensor room = at::zeros({size_ + 1}, at::kByte);
  const PieceList bytes = cut_evenly(piece_of(room), size_ + 1);
  Clock::duration least = Clock::duration::max();
  for (int attempt = 0; attempt < 4; ++attempt) {
    const Clock::time_point start = Clock::now();
    all_to_all(call, Pieces(bytes).first(size_),
               PieceList(size_, bytes.back()));
    least = std::min(least, Clock::now() - start);
  }
  return least;
}

void C10dBackend::all_reduce_fed(Call& call, const Feed& feed) {
  if (!inbox_) {
    round_trip_ = time_round_trip(call);
    inbox_ = Pipeline::make_inbox(group_);
  }
  const Feed chunks = feed.in_chunks(size_);
  const auto pipeline = std::make_shared<Pipeline>(
      group_, chunks.items, call.reduction(), isa_, limit_of(call), inbox_);
  try {
    pipeline->start(round_trip_);
    for (std::size_t i = 0; i < chunks.items.size(); ++i) {
      chunks.await(call, i);
      await(call, [&] { return pipeline->may_send(i); });
      pipeline->send(i);
    }
    for (std::size_t i = 0; i < chunks.items.size(); ++i) {
      await(call, [&] { return pipeline->is_done(i); });
      chunks.finish(i);
    }
  } catch (...) {
    pipeline->abandon();
    throw;
  }
  pipeline->join();
}

void C10dBackend::all_reduce(Call& call, const Piece& data) {
  if (own_gloo_) {
    all_reduce_fed(call, {{{data, call.signature.dtype}}});
    return;
  }
  if (is_plain_sum(call)) {
    const at::Tensor own = tensor_of(data, call.signature.dtype);
    std::vector<at::Tensor> tensors{reachable(own)};
    run(call, c10d::AllreduceOptions{}, [&](const auto& options) {
      return group_->allreduce(tensors, options);
    });
    fetch(own, tensors[0]);
    if (call.reduction().is_mean) {
      own.div_(size_);
    }
    return;
  }
  const PieceList shares = cut_into_lines(data, size_);
  reduce_scatter(call, shares[rank_], shares);
  all_gather(call, shares, shares[rank_]);
}

void C10dBackend::all_gather(Call& call, Pieces outputs, const Piece& input) {
  if (own_gloo_) {
    all_to_all(call, outputs, std::vector(size_, input));
    return;
  }
  if (input.bytes > 0 &&
      std::ranges::count(outputs, input.bytes, &Piece::bytes) == size_) {
    const Row received(outputs);
    at::Tensor to = reachable(received.tensor());
    at::Tensor sent = reachable(tensor_of(input));
    run(call, c10d::AllgatherOptions{}, [&](const auto& options) {
      return std::invoke(kAllGatherSingle, *group_, to, sent, options);
    });
    fetch(received.tensor(), to);
    received.unpack();
    return;
  }
  copy_into(outputs[rank_], input.data);
  for (int root = 0; root < size_; ++root) {
    broadcast(call, outputs[root], root);
  }
}

void C10dBackend::reduce_scatter(Call& call, const Piece& output,
                                 Pieces inputs) {
  const std::int64_t window =
      std::max<std::int64_t>(kCollectBytes / size_ / 64, 1) * 64;
  const std::int64_t longest = longest_of(inputs);
  const at::Tensor collected = scratch(std::min(window, output.bytes) * size_);
  for (std::int64_t offset = 0; offset < longest; offset += window) {
    const Piece part = output.window(offset, window);
    const PieceList received =
        cut_evenly(piece_of(collected).window(0, part.bytes * size_), size_);
    PieceList sent;
    std::vector<std::intptr_t> sources;
    for (int peer = 0; peer < size_; ++peer) {
      sent.push_back(inputs[peer].window(offset, window));
      sources.push_back(reinterpret_cast<std::intptr_t>(received[peer].data));
    }
    all_to_all(call, received, sent);
    kernels::reduce(isa_, call.reduction(), call.signature.dtype, sources,
                    std::array{reinterpret_cast<std::intptr_t>(part.data)},
                    part.bytes / call.item_bytes());
  }
}

void C10dBackend::all_to_all(Call& call, Pieces outputs, Pieces inputs) {
  if (own_gloo_) {
    await(call, *start_swap(call, outputs, inputs, kDataTag));
    copy_into(outputs[rank_], inputs[rank_].data);
    return;
  }
  const Row received(outputs);
  const Row sent(inputs);
  sent.pack();
  at::Tensor to = reachable(received.tensor());
  at::Tensor from = reachable(sent.tensor());
  std::vector<std::int64_t> to_splits = received.splits();
  std::vector<std::int64_t> from_splits = sent.splits();
  run(call, c10d::AllToAllOptions{}, [&](const auto& options) {
    return std::invoke(kAllToAllSingle, *group_, to, from, to_splits,
                       from_splits, options);
  });
  fetch(received.tensor(), to);
  received.unpack();
}

void C10dBackend::start(Transfer transfer, Completion& /*completion*/) {
  if (via_) {
    refuse(transfer.describe(), " needs a back end for the CPU, as in \"cpu:",
           "costep,cuda:nccl\"; a duplicate() of this group has one");
  }
  start_message(group_, own_gloo_, std::move(transfer));
}

void C10dBackend::abort(const std::string& /*reason*/) noexcept {
  if (aborted_.exchange(true)) {
    return;
  }
  // Gloo has no abort, but closes every connection when a receive times out.
  // That ends our own pending calls, and the peers' with them.
  for (int peer = 0; own_gloo_ && peer < size_; ++peer) {
    try {
      std::vector<at::Tensor> never{scratch(1)};
      if (peer != rank_) {
        group_->recv(never, peer, kSilentTag)
            ->wait(std::chrono::milliseconds(1));
      }
    } catch (const std::exception&) {
      continue;  // the timeout, or that connection was closed already
    }
  }
}

}  // namespace costep::detail
