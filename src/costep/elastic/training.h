#pragma once

#include <ATen/core/Generator.h>

#include "costep/elastic/roster.h"
#include "costep/elastic/snapshots.h"
#include "costep/elastic/watch.h"

namespace costep::elastic::detail {

/// What a rank does within epochs, and what it keeps from one to the next.
///
/// An epoch begins with resume(). Then train() repeats this: the ranks take a
/// snapshot, rank 0 broadcasts its Orders, and all take as many steps as those
/// say. Only rank 0's clock counts, so the ranks never differ on when to save.
class Training {
 public:
  Training(const Program& program, std::int64_t steps, const Options& options,
           const Roster& roster)
      : program_(program), steps_(steps), options_(options), roster_(roster) {}

  /// Builds the state for `group`, and loads the newest snapshot or checkpoint.
  /// `only_saves` changes only the line that is logged.
  void resume(const Epoch& epoch, const Group& group, bool only_saves);

  /// Takes steps until the last is done, or a newcomer waits.
  Ending train(const Group& group, Watch& watch);

  /// Writes a checkpoint if there is a directory, unless the weights have
  /// diverged: it would replace the only good one. Returns whether it has.
  bool save(const Group& group);

  /// The steps that have been taken, at most.
  std::int64_t furthest() const { return furthest_; }

 private:
  /// What rank 0 decides at a snapshot.
  struct Orders {
    std::int64_t interval;  // the steps until the next snapshot
    std::int64_t saves;     // whether to write a checkpoint now
    std::int64_t admits;    // whether to end the epoch for a newcomer
  };

  /// A default generator, and the seed that build() has left it with.
  struct Seeded {
    at::Generator generator;
    std::uint64_t seed;
  };

  checkpoint::State entries();
  bool adopt_weights();
  bool has_diverged(const Communicator& comm);
  void seed_generators(std::optional<std::int64_t> step);
  std::int64_t saved_index(const Communicator& comm) const;
  Orders take_snapshot(const Group& group, const std::vector<int>& hosts,
                       std::optional<Clock::duration> step_time);

  const Program& program_;
  const std::int64_t steps_;
  const Options& options_;
  const Roster& roster_;
  Snapshots snapshots_;
  std::vector<Seeded> generators_;
  std::set<std::string> built_nonfinite_;  // on purpose, as a mask may be
  std::set<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>>
      weights_;               // of the last state
  std::int64_t index_ = 0;    // of the next step
  std::int64_t reached_ = 0;  // the same, before a load has set it back
  std::int64_t furthest_ = 0;
  std::int64_t interval_ = 1;
  Clock::duration last_cost_ = Clock::duration::max();
  Clock::time_point saved_at_ = Clock::now();
};

}  // namespace costep::elastic::detail
