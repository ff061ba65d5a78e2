// Jobs that share a directory whose locks do nothing, as between NFS clients.

#include <sys/file.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <thread>

#include "tests/checkpoint/support.h"
#include "tests/ranks.h"

namespace {
std::atomic<bool> locks_work = true;
}

// The library calls this in place of the C library's.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" int flock(int descriptor, int operation) noexcept {
  return locks_work ? syscall(SYS_flock, descriptor, operation) : 0;
}

namespace costep::testing {
namespace {

/// An entry that lets another job act, once, in the midst of a save or a load.
struct Interlude {
  checkpoint::Value state_dict() {
    if (const auto act = std::exchange(action, {})) {
      act();
    }
    return {};
  }
  void load_state_dict(const checkpoint::Value& /*saved*/) {}

  std::function<void()> action;
};

class WithoutLocks : public ::testing::Test {
 protected:
  WithoutLocks() { locks_work = false; }
  ~WithoutLocks() override { locks_work = true; }

  void save(int step, Interlude interlude = {}) const {
    checkpoint::save(
        {{"step", step}, {"interlude", interlude}, {"x", inputs(step)}},
        scratch.path);
  }

  /// The step of the checkpoint, which must be whole.
  int saved_step() const {
    const checkpoint::Value saved = checkpoint::read(scratch.path);
    const int step = saved.at("step").as<int>();
    EXPECT_TRUE(saved.at("x").as<at::Tensor>().equal(inputs(step)));
    return step;
  }

  Scratch scratch;
};

TEST_F(WithoutLocks, TheLaterOfTwoSavesWins) {
  for (const int step : {1, 3}) {  // the first save, and one that replaces
    EXPECT_THAT([&] { save(step, {[&] { save(step + 1); }}); },
                is_refused("another job has begun a later save"));
    EXPECT_EQ(saved_step(), step + 1);
    EXPECT_EQ(
        std::distance(std::filesystem::directory_iterator(scratch.path), {}),
        2);
  }
}

TEST_F(WithoutLocks, ALoadThatASaveOvertakesStartsAgain) {
  save(1);
  spawn(2, [&](Group world) {
    Interlude interlude;
    if (world.rank() == 1) {
      interlude.action = [&] { save(2); };
    }
    int step = 0;
    at::Tensor x;
    checkpoint::load({{"step", step}, {"interlude", interlude}, {"x", x}},
                     scratch.path, world);
    EXPECT_EQ(step, 2);
    EXPECT_TRUE(x.equal(inputs(2)));
  });
}

TEST_F(WithoutLocks, RacingSavesAlwaysLeaveAWholeCheckpoint) {
  save(0);
  const auto race = [&](int first) {
    for (int step = first; step < first + 100; ++step) {
      try {
        save(step);
      } catch (const checkpoint::CheckpointError& error) {
        EXPECT_THAT(error.what(), ::testing::HasSubstr("another job"));
      }
      EXPECT_NO_THROW(saved_step());
    }
  };
  const std::jthread one(race, 100);
  const std::jthread other(race, 200);
  for (int reads = 0; reads < 100; ++reads) {
    EXPECT_NO_THROW(saved_step());
  }
}

}  // namespace
}  // namespace costep::testing
