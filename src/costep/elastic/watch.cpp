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

void Watch::Alarm::sound(const std::string& why) {
  if (!has_sounded) {
    reason = why;
    has_sounded = true;
  }
}

Interrupt Watch::alarm() const {
  return [alarm = alarm_] {
    if (alarm->has_sounded) {
      throw CommError(alarm->reason);
    }
  };
}

void Watch::run(const Board& board, Milliseconds silence) {
  const std::size_t next = (epoch_.rank_of(self_) + 1) % epoch_.members.size();
  Probe probe(epoch_.members[next], silence);
  const Milliseconds pause = std::min(Milliseconds(100), silence / 8);
  Json replied;
  while (!stops_) {
    if (const Json asked = board.peek("ask/" + self_.token); asked != replied) {
      board.set("reply/" + self_.token, replied = asked);
    }
    const bool is_stalled = Clock::now() - progress_.load() >= silence / 2;
    if (const auto gone = probe.look(board, self_, is_stalled)) {
      board.end(epoch_, *gone);
    }
    if (const auto ending = board.ending_of(epoch_)) {
      answer(board, *ending, /*stays=*/true);
      return;
    }
    std::unique_lock lock(mutex_);
    stopped_.wait_for(lock, pause, [&] { return stops_.load(); });
  }
}

void Watch::answer(const Board& board, const Ending& ending, bool stays) const {
  if (ending.kind == Ending::kDone) {
    return;
  }
  alarm_->sound(ending.reason);
  Member now = self_;
  now.is_new = is_new_;
  board.set(c10::str("present/", epoch_.number, "/", self_.token),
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
  stop();
  try {
    Ending first = board.end(epoch_, ending);
    answer(board, first, stays);
    return first;
  } catch (const std::exception& error) {
    alarm_->sound(error.what());
    throw;
  }
}

}  // namespace costep::elastic::detail
