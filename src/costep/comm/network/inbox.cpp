#include "costep/comm/network/inbox.h"

#include "costep/comm/network/c10d_backend.h"
#include "costep/comm/operands.h"

namespace costep::detail {
namespace {

/// Half of it keeps a link of 1 Gbit/s busy through 60 ms of delay.
constexpr std::int64_t kInboxBytes = 16 << 20;

}  // namespace

Inbox::Inbox(c10::intrusive_ptr<c10d::ProcessGroup> group,
             std::int64_t place_bytes)
    : group_(std::move(group)), place_bytes_(place_bytes) {
  const std::int64_t slot = place_bytes * (group_->getSize() - 1);
  const std::int64_t slots =
      std::max<std::int64_t>(kInboxBytes / std::max(slot, place_bytes), 4);
  slots_ = slots;
  memory_ = scratch(slots * slot);
}

Piece Inbox::place_of(std::size_t slot, int peer) const {
  const std::int64_t place =
      static_cast<std::int64_t>(slot % slots_) * (group_->getSize() - 1) +
      (peer < group_->getRank() ? peer : peer - 1);
  return piece_of(memory_).window(place * place_bytes_, place_bytes_);
}

void Inbox::expect(std::size_t count) try {
  while (posted_.size() < std::min(count, slots_)) {
    std::vector<c10::intrusive_ptr<c10d::Work>> receives;
    for (int peer = 0; peer < group_->getSize(); ++peer) {
      if (peer != group_->getRank()) {
        std::vector one{tensor_of(place_of(taken_ + posted_.size(), peer))};
        receives.push_back(group_->recv(one, peer, kOperandTag));
      }
    }
    posted_.push_back(std::move(receives));
  }
} catch (const std::exception& error) {
  throw failure_of(error);
}

std::vector<std::intptr_t> Inbox::take(std::chrono::milliseconds timeout) try {
  for (const auto& receive : posted_.front()) {
    receive->wait(timeout);
  }
  std::vector<std::intptr_t> places(group_->getSize());
  for (int peer = 0; peer < group_->getSize(); ++peer) {
    if (peer != group_->getRank()) {
      places[peer] =
          reinterpret_cast<std::intptr_t>(place_of(taken_, peer).data);
    }
  }
  posted_.pop_front();
  ++taken_;
  return places;
} catch (const std::exception& error) {
  throw failure_of(error);
}

}  // namespace costep::detail
