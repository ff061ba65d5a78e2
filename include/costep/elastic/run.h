#pragma once

#include <chrono>
#include <filesystem>
#include <memory>
#include <optional>

#include "costep/checkpoint/entry.h"
#include "costep/comm/group.h"

namespace costep::elastic {

/// The options of run().
struct Options {
  /// With fewer ranks, the job waits for more.
  int min_ranks = 1;

  /// Where checkpoints go. The job starts from the one that is there, and goes
  /// back to it if too many ranks are lost at once. SIGTERM and SIGINT then end
  /// a rank only after the job has saved its newest snapshot there.
  std::optional<std::filesystem::path> directory;

  /// The time between two checkpoints. There is also one at the end. None is
  /// written once trainable weights have become infinite or NaN.
  std::chrono::milliseconds save_every = std::chrono::minutes(10);

  /// The steps between two snapshots. By default they take 3% of the time.
  std::optional<std::int64_t> snapshot_every;

  /// How many ranks hold each part of a snapshot, at least.
  int copies = 2;

  /// A rank that has not answered for this long is left out, until it does. A
  /// thread answers for it, so a long step is no silence.
  std::chrono::milliseconds silence = std::chrono::seconds(3);

  /// The longest wait for `min_ranks`, or for the store.
  std::chrono::milliseconds patience = std::chrono::minutes(10);

  /// Opens the store where the ranks meet. That must outlive any of them, and
  /// serves one job. By default it is COSTEP_STORE, or else the launcher's.
  std::function<c10::intrusive_ptr<c10d::Store>()> store;

  /// Those of each group.
  GroupOptions group;
};

/// What run() throws on a rank that comes after the job has been completed.
class Finished : public Error {
 public:
  using Error::Error;
};

namespace detail {

/// The user's part of a job, in either language.
struct Program {
  std::function<void(const Group&)> build;
  std::function<checkpoint::State()> entries;
  std::function<void(std::int64_t, const Group&)> step;

  /// Lets go of what `build` has made.
  std::function<void()> drop;

  /// Whether an exception, such as Ctrl-C's, ends this rank alone.
  std::function<bool(const std::exception_ptr&)> leaves = nullptr;
};

void run(const Program& program, std::int64_t steps, const Options& options);

}  // namespace detail

/// Trains for `steps` steps on whichever ranks are alive, and returns the last
/// state. A job with failures ends with the weights of one without, apart from
/// rounding, if each step depends only on the state and its index.
///
/// `build(group)` returns the state: an object with `checkpoint_entries()`. It
/// is called again whenever the ranks change, and then loaded from the newest
/// snapshot. `step(state, index, group)` trains one step, and may be called
/// again with an earlier index. Before each, the default generators are seeded
/// from that index and the seed that `build` has left them with.
///
/// Any exception but a CommError ends the job on every rank.
template <class Build, class Step>
auto run(Build build, Step step, std::int64_t steps,
         const Options& options = {}) {
  using State = decltype(build(std::declval<const Group&>()));
  std::unique_ptr<State> state;
  detail::run({.build =
                   [&](const Group& group) {
                     // NOLINTNEXTLINE(*-make-unique): a state need not be
                     // movable.
                     state.reset(new State(build(group)));
                   },
               .entries = [&] { return state->checkpoint_entries(); },
               .step = [&](std::int64_t index,
                           const Group& group) { step(*state, index, group); },
               .drop = [&] { state.reset(); }},
              steps, options);
  return state;
}

}  // namespace costep::elastic
