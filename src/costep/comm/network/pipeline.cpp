#include "costep/comm/network/pipeline.h"

#include "costep/comm/network/c10d_backend.h"
#include "costep/comm/operands.h"

namespace costep::detail {
namespace {

/// To send up to this much more is faster than a second trip.
constexpr std::int64_t kSpareBytes = 32 << 10;

}  // namespace

Pipeline::Pipeline(c10::intrusive_ptr<c10d::ProcessGroup> group,
                   const std::vector<Feed::Item>& chunks,
                   kernels::Reduction reduction, kernels::Isa isa,
                   std::chrono::milliseconds timeout,
                   std::shared_ptr<Inbox> inbox)
    : group_(std::move(group)),
      rank_(group_->getRank()),
      size_(group_->getSize()),
      reduction_(std::move(reduction)),
      isa_(isa),
      timeout_(timeout),
      inbox_(std::move(inbox)) {
  std::int64_t total = 0;
  for (const Feed::Item& chunk : chunks) {
    total += chunk.data.bytes;
  }
  owns_whole_ = total * (size_ - 2) <= kSpareBytes;
  for (const auto& [data, dtype] : chunks) {
    chunks_.push_back(
        {tensor_of(data), dtype,
         owns_whole_ ? PieceList(size_, data) : cut_into_lines(data, size_)});
    awaited_ += chunks_.back().shares[rank_].bytes > 0 ? 1 : 0;
  }
}

std::shared_ptr<Inbox> Pipeline::make_inbox(
    const c10::intrusive_ptr<c10d::ProcessGroup>& group) {
  const int size = group->getSize();
  const std::int64_t share = Feed::longest_chunk(size) / (size > 2 ? size : 1);
  return std::make_shared<Inbox>(group, (share + 63) / 64 * 64);
}

void Pipeline::post(Transfers& list, bool sending, int tag,
                    const auto& piece_for) try {
  for (int distance = 1; distance < size_; ++distance) {
    const int peer = (rank_ + distance) % size_;
    if (const Piece piece = piece_for(peer); piece.bytes > 0) {
      std::vector one{tensor_of(piece)};
      list.push_back(sending ? group_->send(one, peer, tag)
                             : group_->recv(one, peer, tag));
    }
  }
} catch (const std::exception& error) {
  throw failure_of(error);
}

void Pipeline::complete(Transfers& list) const try {
  for (const auto& transfer : list) {
    transfer->wait(timeout_);
  }
  list.clear();
} catch (const std::exception& error) {
  throw failure_of(error);
}

void Pipeline::send(std::size_t chunk) {
  Chunk& own = chunks_[chunk];
  const auto share_of = [&](int peer) { return own.shares[peer]; };
  // An owner answers only once it has all of what lay there.
  if (!owns_whole_) {
    post(own.rest, /*sending=*/false, kResultTag, share_of);
  }
  post(owns_whole_ ? own.sends : own.rest, /*sending=*/true, kOperandTag,
       share_of);
  {
    const std::lock_guard lock(mutex_);
    ++sent_;
  }
  changed_.notify_all();
}

void Pipeline::reduce(std::size_t chunk) {
  Chunk& own = chunks_[chunk];
  const Piece& share = own.shares[rank_];
  if (share.bytes == 0) {
    return;
  }
  complete(own.sends);
  std::vector<std::intptr_t> sources = inbox_->take(timeout_);
  sources[rank_] = reinterpret_cast<std::intptr_t>(share.data);
  kernels::reduce(isa_, reduction_, own.dtype, sources, {&sources[rank_], 1},
                  share.bytes / static_cast<int>(c10::elementSize(own.dtype)));
  if (!owns_whole_) {
    post(own.rest, /*sending=*/true, kResultTag, [&](int) { return share; });
  }
  inbox_->expect(--awaited_);
}

void Pipeline::start(Clock::duration round_trip) {
  // At 10 Gbit/s a chunk takes 400 us. The other half of the inbox is for the
  // word that a slot is free to get through.
  lead_ = std::min<std::size_t>(3 + round_trip / std::chrono::microseconds(400),
                                inbox_->slots() / 2);
  inbox_->expect(awaited_);
  // Gloo's transfers end only inside a wait that cannot be interrupted.
  start_stage(sent_, reduced_, [this](std::size_t chunk) { reduce(chunk); });
  if (!owns_whole_) {
    start_stage(reduced_, returned_,
                [this](std::size_t chunk) { complete(chunks_[chunk].rest); });
  }
}

void Pipeline::start_stage(const std::size_t& after, std::size_t& count,
                           std::function<void(std::size_t)> work) {
  stages_.emplace_back([self = shared_from_this(), this, &after, &count,
                        work = std::move(work)] {
    std::unique_lock lock(mutex_);
    while (count < chunks_.size()) {
      changed_.wait(lock, [&] { return after > count || failure_; });
      if (failure_) {
        return;
      }
      lock.unlock();
      std::exception_ptr error;
      try {
        work(count);
      } catch (...) {
        error = std::current_exception();
      }
      lock.lock();
      count += error ? 0 : 1;
      failure_ = failure_ ? failure_ : error;
      changed_.notify_all();
    }
  });
}

bool Pipeline::await(const auto& condition) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, Deadline::kSlice,
                    [&] { return condition() || failure_; });
  if (failure_) {
    std::rethrow_exception(failure_);
  }
  return condition();
}

bool Pipeline::may_send(std::size_t chunk) {
  return await([&] { return chunk < reduced_ + lead_; });
}

bool Pipeline::is_done(std::size_t chunk) {
  return await([&] { return chunk < (owns_whole_ ? reduced_ : returned_); });
}

// The inbox is filled only now. A peer that had ended its job would answer that
// word by resetting the connection, and drop what it had not yet sent.
void Pipeline::join() try {
  std::ranges::for_each(stages_, &std::thread::join);
  inbox_->expect(inbox_->slots());
} catch (const CommError&) {  // NOLINT(*-empty-catch): the next call reports it
}

void Pipeline::abandon() {
  std::ranges::for_each(stages_, &std::thread::detach);
  const std::lock_guard lock(mutex_);
  failure_ = std::make_exception_ptr(CommError("the call was given up"));
  changed_.notify_all();
}

}  // namespace costep::detail
