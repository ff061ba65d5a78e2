#include "costep/elastic/watch.h"

#include <utility>

namespace costep::elastic::detail {

Watch::Watch(const Board& board, Epoch epoch, const Member& self,
             Milliseconds silence)
    : epoch_(std::move(epoch)), self_(self), is_new_(self.is_new) {
  const Interrupt when_stopped = [this] {
    if (stops_) {
      throw CommError("the watch has ended");
    }
  };
  thread_.start([this, own = board.with(when_stopped), silence] {
    try {
      run(own, silence);
    } catch (const std::exception& error) {
      if (!stops_) {
        alarm_->sound(error.what());
      }
    }
  });
}

void Watch::run(const Board& board, Milliseconds silence) {
  Epoch epoch = epoch_;
  const auto probe_next = [&] {
    const std::size_t next = (epoch.rank_of(self_) + 1) % epoch.members.size();
    return Probe(epoch.members[next], silence);
  };
  Probe probe = probe_next();
  bool has_answered = false;
  const Milliseconds pause = std::min(Milliseconds(100), silence / 8);
  Json replied;
  while (!stops_) {
    if (const Json asked = board.peek("ask/" + self_.token); asked != replied) {
      board.set("reply/" + self_.token, replied = asked);
    }
    if (!has_answered) {
      const bool is_stalled = Clock::now() - progress_.load() >= silence / 2;
      if (const auto gone = probe.look(board, self_, is_stalled)) {
        board.end(epoch, *gone);
      }
      if (const auto ending = board.ending_of(epoch)) {
        answer(board, epoch, *ending, /*stays=*/true);
        has_answered = true;
      }
    } else if (const Json next =
                   board.peek(c10::str("epoch/", epoch.number + 1));
               !next.is_null()) {
      epoch = Epoch::parse(next);
      if (epoch.rank_of(self_) < 0) {
        return;
      }
      probe = probe_next();
      has_answered = false;
    }
    std::unique_lock lock(mutex_);
    stopped_.wait_for(lock, pause, [&] { return stops_.load(); });
  }
}

void Watch::answer(const Board& board, const Epoch& epoch, const Ending& ending,
                   bool stays) const {
  if (ending.kind == Ending::kDone) {
    return;
  }
  alarm_->sound(ending.reason);
  Member now = self_;
  now.is_new = is_new_;
  board.set(c10::str("present/", epoch.number, "/", self_.token),
            stays ? now.to_json() : Json(false));
}

void Watch::stop() {
  {
    const std::scoped_lock lock(mutex_);
    stops_ = true;
  }
  stopped_.notify_all();
  std::exchange(thread_, {}).join();
}

Ending Watch::end(const Board& board, const Ending& ending, bool stays) {
  if (!stays) {
    stop();
  }
  try {
    Ending first = board.end(epoch_, ending);
    answer(board, epoch_, first, stays);
    return first;
  } catch (const std::exception& error) {
    alarm_->sound(error.what());
    throw;
  }
}

}  // namespace costep::elastic::detail
