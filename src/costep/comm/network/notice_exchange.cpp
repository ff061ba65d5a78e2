// Notices differ in length, so they travel in *slots*: room for the longest,
// which starts with the length in use.

#include "costep/comm/network/notice_exchange.h"

#include <cstring>
#include <numeric>

#include "costep/comm/network/notice.h"
#include "costep/comm/operands.h"

namespace costep::detail {
namespace {

constexpr std::int64_t kLengthBytes = sizeof(std::int64_t);

std::int64_t slot_bytes(std::int64_t notices, int group_size) {
  return kLengthBytes + notices * Notice::capacity(group_size);
}

void fill_slot(const Piece& slot, const std::string& text) {
  const std::int64_t length = std::ssize(text);
  std::memcpy(slot.data, &length, kLengthBytes);
  std::memcpy(slot.data + kLengthBytes, text.data(), length);
}

std::string_view text_in(const Piece& slot) {
  std::int64_t length = 0;
  std::memcpy(&length, slot.data, kLengthBytes);
  if (length < 0 || length > slot.bytes - kLengthBytes) {
    throw CommError(
        "the ranks disagree: one has called the c10d group itself, where "
        "another called it through costep");
  }
  return {reinterpret_cast<const char*>(slot.data + kLengthBytes),
          static_cast<std::size_t>(length)};
}

}  // namespace

Routes Routes::through(Backend& backend, int rank, int size) {
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return {.rank = rank, .hosts = {std::move(ranks)}, .near = &backend};
}

NoticeExchange::NoticeExchange(const Routes& routes, const Call& call,
                               const std::string& own)
    : routes_(routes),
      neighbours_(routes.hosts[host_of(routes.hosts, routes.rank)]),
      call_{.signature = {.op = Op::kAllGather},
            .number = call.number,
            .group_size = call.group_size,
            .timeout = call.timeout,
            .interrupt = call.interrupt,
            .part_of = &call} {
  if (neighbours_.size() == 1) {
    nearby_ = own;
  } else {
    const auto count = static_cast<int>(neighbours_.size());
    const at::Tensor room = scratch(count * slot_bytes(1, call.group_size));
    std::memset(room.data_ptr(), 0, room.nbytes());
    const PieceList slots = cut_evenly(piece_of(room), count);
    const Piece& own_slot = slots[std::ranges::find(neighbours_, routes.rank) -
                                  neighbours_.begin()];
    fill_slot(own_slot, own);
    routes.near->all_gather(call_, slots, own_slot);
    for (const Piece& slot : slots) {
      nearby_ += text_in(slot);
    }
  }
  if (routes.far != nullptr) {
    start_swap();
  }
}

void NoticeExchange::start_swap() {
  incoming_ = scratch(std::ssize(routes_.hosts) * kLengthBytes +
                      call_.group_size * Notice::capacity(call_.group_size));
  slots_.clear();
  Piece own;
  std::int64_t offset = 0;
  for (const std::vector<int>& host : routes_.hosts) {
    slots_.push_back(piece_of(incoming_).window(
        offset, slot_bytes(std::ssize(host), call_.group_size)));
    offset += slots_.back().bytes;
    own = &host == &neighbours_ ? slots_.back() : own;
  }
  fill_slot(own, nearby_);
  swap_ = routes_.far->start_notices(
      call_, slots_, own.window(0, kLengthBytes + std::ssize(nearby_)));
}

void NoticeExchange::check_neighbours() const {
  if (routes_.near != nullptr) {
    // A leader's neighbours wait for it, whereas they may finish before each
    // other.
    routes_.near->check_alive(routes_.far != nullptr ? neighbours_
                                                     : std::span<const int>());
  }
}

std::string NoticeExchange::await() {
  if (routes_.far == nullptr) {
    return nearby_;
  }
  const Interrupt watch = [&] {
    check_neighbours();
    if (*call_.interrupt) {
      (*call_.interrupt)();
    }
  };
  Call watching = call_;
  watching.interrupt = &watch;
  routes_.far->await(watching, *swap_);
  call_.waited = watching.waited;
  std::string all;
  for (const Piece& slot : slots_) {
    all += text_in(slot);
  }
  return all;
}

void NoticeExchange::share(std::string& all) {
  if (routes_.hosts.size() > 1 && neighbours_.size() > 1) {
    std::int64_t length = std::ssize(all);
    routes_.near->broadcast(
        call_, {reinterpret_cast<std::byte*>(&length), kLengthBytes}, 0);
    all.resize(length);
    routes_.near->broadcast(
        call_, {reinterpret_cast<std::byte*>(all.data()), length}, 0);
  }
}

void NoticeExchange::conclude(const std::string& reason) try {
  if (routes_.far == nullptr) {
    routes_.near->barrier(call_);
    return;
  }
  if (routes_.near != nullptr) {
    routes_.near->abort(reason);
  }
  start_swap();
  routes_.far->await(call_, *swap_);
} catch (const CommError&) {
  return;  // a faster rank has concluded, and closed its connections
}

}  // namespace costep::detail
