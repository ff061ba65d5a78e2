#include <csignal>
#include <random>
#include <thread>

#include "tests/checkpoint/support.h"
#include "tests/ranks.h"

namespace costep::testing {
namespace {

constexpr double kNoise = 0.1;

/// All that a job needs to go on exactly, with a generator for each rank.
checkpoint::State start(Trainer& trainer) {
  manual_seed(100 + trainer.world.rank());
  checkpoint::State state = trainer.state();
  state.emplace_back("generator", default_generator());
  return state;
}

/// Saves after every step. Once `calm` steps are done, `fraction` of a step's
/// time passes before the `victims` (a bit for each rank) are killed.
void train_until_killed(Group world, const std::filesystem::path& directory,
                        bool async, int calm, double fraction,
                        int victims) try {
  Trainer trainer(world, 0);
  const checkpoint::State state = start(trainer);
  std::chrono::duration<double> period = std::chrono::milliseconds(20);
  for (int step = 0;; ++step) {
    if (step == calm && (victims >> world.rank() & 1) != 0) {
      std::thread([delay = fraction * period] {
        std::this_thread::sleep_for(delay);
        kill(getpid(), SIGKILL);
      }).detach();
    }
    if (step == 0 && checkpoint::exists(directory)) {
      checkpoint::load(state, directory, world);
    }
    const auto began = std::chrono::steady_clock::now();
    trainer.step(kNoise);
    if (async) {
      checkpoint::async_save(state, directory, world);
    } else {
      checkpoint::save(state, directory, world);
    }
    period = std::chrono::steady_clock::now() - began;
  }
} catch (const CommError&) {  // NOLINT(bugprone-empty-catch): the peer is dead
}

std::ptrdiff_t count_files(const std::filesystem::path& directory) {
  return std::distance(std::filesystem::directory_iterator(directory), {});
}

TEST(Checkpoint, AJobThatIsKilledFiftyTimesEndsAsAnUnbrokenOne) {
  if (all_kinds().size() == 1) {
    GTEST_SKIP() << "ThreadSanitizer cannot follow processes";
  }
  const Scratch scratch;
  const unsigned seed = std::random_device()();
  SCOPED_TRACE(seed);
  std::mt19937 random(seed);
  int interrupted_saves = 0;
  for (int attempt = 0; attempt < 50; ++attempt) {
    const double fraction = std::uniform_real_distribution(0.0, 1.5)(random);
    const int victims = std::uniform_int_distribution(1, 3)(random);
    run_ranks(Ranks::kProcesses, 2, [&](Group world) {
      const bool async = attempt % 2 == 1;
      train_until_killed(world, scratch.path, async,
                         attempt % 3 + (async ? 1 : 0), fraction, victims);
    });
    interrupted_saves += count_files(scratch.path) > 3 ? 1 : 0;
    ASSERT_LE(count_files(scratch.path), 6) << "leftovers pile up";
  }
  EXPECT_GT(interrupted_saves, 0);
  RecordProperty("interrupted_saves", interrupted_saves);

  run_ranks(Ranks::kProcesses, 2, [&](Group world) {
    Trainer resumed(world, 0);
    const checkpoint::State state = start(resumed);
    checkpoint::load(state, scratch.path, world);
    const std::int64_t steps = resumed.scheduler.steps() + 3;
    EXPECT_GT(steps, 49);
    resumed.train_until(steps, kNoise);
    checkpoint::save(state, scratch.path, world);

    Trainer whole(world, 0);
    start(whole);
    whole.train_until(steps, kNoise);
    EXPECT_TRUE(resumed.model->weights().equal(whole.model->weights()));
  });
  EXPECT_EQ(count_files(scratch.path), 3);
}

TEST(Checkpoint, AnAsyncSaveOutlastsItsRanksAndHoldsTheStateOfItsCall) {
  const Scratch scratch;
  at::Tensor expected;
  spawn(2, [&](Group world) {
    Trainer trainer(world, 0);
    trainer.train_until(2);
    const checkpoint::SaveFuture first =
        checkpoint::async_save(trainer.state(), scratch.path, world);
    trainer.train_until(3);
    checkpoint::async_save(trainer.state(), scratch.path, world);
    EXPECT_TRUE(first.done());
    first.result();
    trainer.train_until(6);
    if (world.rank() == 0) {
      expected = trainer.model->weights();
    }
  });
  spawn(2, [&](Group world) {
    Trainer resumed(world, 1);
    checkpoint::load(resumed.state(), scratch.path, world);
    EXPECT_EQ(resumed.scheduler.steps(), 3);
    resumed.train_until(6);
    EXPECT_TRUE(resumed.model->weights().equal(expected));
  });
}

}  // namespace
}  // namespace costep::testing
