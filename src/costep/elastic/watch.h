#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>

#include "costep/base/owned_thread.h"
#include "costep/comm/threads/alarm.h"
#include "costep/elastic/board.h"

namespace costep::elastic::detail {

/// A thread that stands for a member during one epoch, however long a step is.
/// It replies to probes, probes the next rank while no step ends, and answers
/// the epoch's end. It then sounds the alarm, which ends the group's waits. If
/// the member is still in its step, it stands for it in later epochs too.
class Watch {
 public:
  Watch(const Board& board, Epoch epoch, const Member& self,
        Milliseconds silence);
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  ~Watch() { stop(); }

  /// A hook that throws a CommError once the alarm has sounded, and otherwise
  /// calls `next`. It outlives the watch.
  Interrupt alarm(Interrupt next = {}) const {
    return Alarm::watch(alarm_, std::move(next));
  }
  bool has_sounded() const { return alarm_->has_sounded(); }

  /// Call this after each step.
  void note_progress() { progress_ = Clock::now(); }

  /// This rank has the job's state.
  void note_state() { is_new_ = false; }

  /// Ends the epoch, and returns the ending that counts. If this rank `stays`,
  /// it asks for a place in the next.
  Ending end(const Board& board, const Ending& ending, bool stays);

 private:
  using Alarm = costep::detail::Alarm;

  void run(const Board& board, Milliseconds silence);
  void answer(const Board& board, const Epoch& epoch, const Ending& ending,
              bool stays) const;
  void stop();

  const Epoch epoch_;
  const Member self_;
  const std::shared_ptr<Alarm> alarm_ = std::make_shared<Alarm>();
  std::atomic<bool> is_new_;
  std::atomic<Clock::time_point> progress_ = Clock::now();
  std::mutex mutex_;
  std::condition_variable stopped_;
  std::atomic<bool> stops_ = false;
  costep::detail::OwnedThread thread_;
};

}  // namespace costep::elastic::detail
