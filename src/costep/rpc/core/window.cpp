#include "costep/rpc/core/window.h"

namespace costep::rpc::detail {

std::optional<uint64_t> Window::enter(int peer, uint16_t lane, uint64_t bytes,
                                      Clock::time_point deadline,
                                      const Interrupt& interrupt) {
  std::unique_lock lock(mutex_);
  Account& account = accounts_[{peer, lane}];
  if (!wait_until(room_, lock, deadline, &interrupt, [&] {
        return account.owed < bytes_ || open_.contains(peer);
      })) {
    return std::nullopt;
  }
  account.owed += bytes;
  account.unbilled += bytes;
  return account.unbilled >= bytes_ / 4 ? std::exchange(account.unbilled, 0)
                                        : 0;
}

void Window::credit(int peer, uint16_t lane, uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  uint64_t& owed = accounts_[{peer, lane}].owed;
  owed -= std::min(owed, bytes);
  room_.notify_all();
}

void Window::open(int peer) {
  const std::lock_guard lock(mutex_);
  open_.insert(peer);
  room_.notify_all();
}

}  // namespace costep::rpc::detail
