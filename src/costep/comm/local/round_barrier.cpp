#include "costep/comm/local/round_barrier.h"

#include <c10/util/ScopeExit.h>

#include "costep/comm/bootstrap/store.h"

namespace costep::detail {

RoundBarrier::RoundBarrier(std::shared_ptr<Segment> segment, int rank,
                           std::vector<Member> members,
                           std::int64_t chunk_bytes)
    : segment_(std::move(segment)),
      rank_(rank),
      members_(std::move(members)),
      layout_(size(), chunk_bytes),
      mapping_(segment_->map(0, layout_.end)),
      one_process_(std::ranges::all_of(members_, &Member::same_process)),
      patience_(Futex::Patience::among(size())) {
  if (!one_process_) {
    segment_->mark_alive(rank);
  }
}

void RoundBarrier::round(Call& call) {
  if (failed()) {
    throw CommError(reason());
  }
  // Sequentially consistent, so the last rank to post sees that it is, and
  // wakes the others. The store also publishes the desk.
  Post& own = next_post();
  own.round = ++round_;
  int awaited = 0;
  const auto complete = [&] {
    while (awaited < size() && has_posted(awaited)) {
      ++awaited;
    }
    return awaited == size();
  };
  if (complete()) {
    hall().futex.wake();
    return;
  }
  Deadline deadline = call.deadline();
  const auto decided = [&] {
    return complete() || failed() || seat(awaited).left;
  };
  for (bool eager = true;
       !hall().futex.wait(decided, eager, patience_) || !complete();
       eager = false) {
    diagnose(call, deadline);
  }
  call.waited += deadline.elapsed();
}

/// Throws if the round cannot end.
void RoundBarrier::diagnose(const Call& call, Deadline& deadline) const {
  const bool expired = deadline.expired();
  const bool had_failed = failed();
  std::vector<int> missing;
  for (int peer = 0; peer < size(); ++peer) {
    if (has_posted(peer)) {
      continue;
    }
    // A rank may post and leave between the two looks.
    const std::string why = had_failed ? "" : absence(peer);
    if (!why.empty() && !has_posted(peer)) {
      fail(why);
      throw CommError(reason());
    }
    missing.push_back(name(peer));
  }
  if (!missing.empty() && (had_failed || expired)) {
    fail(c10::str("rank ", name(rank_), " waited ", deadline.seconds(),
                  " s in ", call.describe(), " for ", name_ranks(missing)));
    throw CommError(reason());
  }
}

// A toucher sets its flag and then looks at the health; a failing rank sets the
// health and then looks at the flags. One of the two sees the other.
void RoundBarrier::touch(c10::function_ref<void()> access) {
  seat(rank_).touching = true;
  const auto done = c10::make_scope_exit(
      [&] { seat(rank_).touching.store(false, std::memory_order_release); });
  if (failed()) {
    throw CommError(reason());
  }
  access();
}

void RoundBarrier::await_untouched() const {
  // Between processes only the arena is touched, which each maps for itself.
  for (int peer = 0; one_process_ && peer < size(); ++peer) {
    while (seat(peer).touching) {
      std::this_thread::yield();
    }
  }
}

void RoundBarrier::fail(const std::string& reason) const {
  Hall::Health well = Hall::kWell;
  if (hall().health.compare_exchange_strong(well, Hall::kFailing)) {
    reason.copy(hall().reason.data(), hall().reason.size() - 1);
    hall().health = Hall::kFailed;
    wake_all();
  }
}

std::string RoundBarrier::reason() const {
  // The writer of the reason could be killed halfway.
  for (int patience = 1000; patience > 0; --patience) {
    if (hall().health == Hall::kFailed) {
      return hall().reason.data();
    }
    std::this_thread::sleep_for(std::chrono::microseconds(500));
  }
  return "a rank died while it reported an error";
}

std::string RoundBarrier::absence(int rank) const {
  const bool dead = !members_[rank].same_process && !segment_->is_alive(rank);
  if (seat(rank).left) {
    return c10::str("rank ", name(rank), " has left the group");
  }
  return dead ? c10::str("the process of rank ", name(rank), " has ended") : "";
}

void RoundBarrier::leave() const {
  if (birthplace_.is_here()) {
    seat(rank_).left = true;
    wake_all();
  }
}

void RoundBarrier::notify(int rank) const {
  ++seat(rank).mail;
  seat(rank).mail_futex.wake();
}

void RoundBarrier::wake_all() const {
  hall().futex.wake();
  for (int peer = 0; peer < size(); ++peer) {
    notify(peer);
  }
}

}  // namespace costep::detail
