// What does not depend on the back end: arguments, the arena, counters, spawn.

#include <ATen/CPUGeneratorImpl.h>
#include <sys/stat.h>

#include <filesystem>
#include <latch>

#include "costep/comm/bootstrap/rendezvous.h"
#include "costep/comm/local/copy.h"
#include "tests/comm/fixture.h"

namespace costep::testing {
namespace {

TEST(Arguments, BadOnesAreRefusedAndTheGroupLivesOn) {
  spawn(2, [](Group g) {
    const at::Tensor x = sample(g.rank(), 4);
    EXPECT_THAT([&] { g.broadcast(x, 2); }, throws<UsageError>("root is 2"));
    EXPECT_THAT([&] { g.all_reduce({}); }, throws<UsageError>("undefined"));
    EXPECT_THAT([&] { g.all_reduce(x.to(at::kMeta)); },
                throws<UsageError>("meta"));
    EXPECT_THAT([&] { g.all_reduce(x[0].expand({4})); },
                throws<UsageError>("share memory"));
    EXPECT_THAT([&] { g.broadcast(x.to_sparse(), 0); },
                throws<UsageError>("sparse"));
    EXPECT_THAT([&] { g.all_gather({x}, x); }, throws<UsageError>("list of 2"));
    EXPECT_THAT([&] { g.all_gather_single(at::ones({7}), x); },
                throws<UsageError>("2 x 4", "7"));
    EXPECT_THAT([&] { g.all_gather_single(at::ones({8}, at::kInt), x); },
                throws<UsageError>("Float", "Int"));
    EXPECT_THAT([&] { g.all_to_all_single(x, x, {2, 2}, {5, -1}); },
                throws<UsageError>("add up to 4"));
    EXPECT_THAT([&] { g.gather({x, x}, x, 1 - g.rank()); },
                throws<UsageError>("only the root"));
    EXPECT_THAT(
        [&] { g.all_reduce_coalesced({x, x.to(at::kLong)}, ReduceOp::kAvg); },
        throws<UsageError>("avg", "Long"));
    EXPECT_THAT([&] { g.new_group({0, 0}); }, throws<UsageError>("distinct"));
    EXPECT_THAT([&] { g.send(x, 1 - g.rank(), -1); },
                throws<UsageError>("tag"));
    EXPECT_THAT([&] { g.allocate(8).tensor(4, {2}, at::kFloat); },
                throws<UsageError>("outside"));
    g.all_reduce(x);
    EXPECT_TRUE(same(x, sample(0, 4) + sample(1, 4)));
  });
}

TEST(Arguments, ConjugateAndTransposedViewsMeanTheirValues) {
  spawn(2, [](Group group) {
    const auto matrix = [](int r) {
      return at::complex(sample(r, 6), sample(r + 2, 6)).view({2, 3});
    };
    const at::Tensor x =
        group.rank() == 0 ? matrix(0).conj() : matrix(1).t().contiguous().t();
    group.all_reduce(x);
    EXPECT_TRUE(same(x, matrix(0).conj() + matrix(1)));
  });
}

TEST(Arguments, AutogradLearnsOfWrites) {
  spawn(2, [](Group group) {
    const at::Tensor y = at::ones({2}).requires_grad_().exp();
    group.all_reduce(y);
    EXPECT_THAT([&] { y.sum().backward(); },
                throws<c10::Error>("modified by an inplace operation"));
  });
}

TEST(Arena, RanksReachEachOthersPartsAndTensorsOutliveTheGroup) {
  for (const Ranks kind : all_kinds()) {
    run_ranks(kind, 3, [](Group group) {
      at::Tensor kept;
      {
        const SharedBlock block = group.allocate(400);
        kept = block.tensor(40, {10}, at::kFloat);
        EXPECT_TRUE(same(kept, at::zeros({10})));
        EXPECT_EQ(kept.storage().nbytes(), 40);
        kept.copy_(sample(group.rank(), 10));
        group.barrier();
        ASSERT_EQ(block.copies().size(), group.shares_memory() ? 3 : 1);
        for (int r = 0; group.shares_memory() && r < 3; ++r) {
          EXPECT_TRUE(
              same(at::from_blob(block.data() + block.copies()[r] + 40, {10}),
                   sample(r, 10)));
        }
        group.barrier();
      }
      const int rank = std::exchange(group, {}).rank();
      EXPECT_TRUE(same(kept, sample(rank, 10)));
    });
  }
}

/// The bytes of memory in this process's costep segments.
std::int64_t segment_bytes() {
  std::int64_t bytes = 0;
  for (const auto& entry :
       std::filesystem::directory_iterator("/proc/self/fd")) {
    struct stat status{};
    std::error_code gone;
    if (std::filesystem::read_symlink(entry, gone)
            .string()
            .starts_with("/memfd:costep") &&
        stat(entry.path().c_str(), &status) == 0) {
      EXPECT_EQ(status.st_mode & 077, 0) << "other users have access";
      bytes += status.st_blocks * 512;
    }
  }
  return bytes;
}

TEST(Arena, MemoryReturnsWhenTheLastRankLetsGo) {
  spawn(2, [](Group group) {
    at::Tensor x = group.zeros({4 << 20}).fill_(1);
    EXPECT_GE(segment_bytes(), 32 << 20);
    group.barrier();
    x.reset();
    group.barrier();
    EXPECT_LT(segment_bytes(), 1 << 20);
  });
  EXPECT_EQ(segment_bytes(), 0);
}

TEST(Counters, CountCallsBytesAndWaiting) {
  spawn(2, [](Group group) {
    std::this_thread::sleep_for(group.rank() * 50ms);
    group.all_reduce(at::ones({10}));
    group.barrier();
    EXPECT_EQ(group.counters().calls, 2);
    EXPECT_EQ(group.counters().bytes, 40);
    const at::Tensor waited =
        at::full({1}, group.counters().waited.count(), at::kLong);
    group.all_reduce(waited);
    EXPECT_GT(waited.item<std::int64_t>(), 0);
  });
}

TEST(Spawn, TheFirstErrorWakesAllRanksAndReachesTheCaller) {
  std::atomic<int> woken = 0;
  std::latch joined(4);
  const auto body = [&](Group world) {
    const Group others = world.split(world.rank() == 2 ? Group::kNoColor : 0);
    joined.arrive_and_wait();
    if (world.rank() == 2) {
      throw std::out_of_range("bad batch");
    }
    // Ranks 1 and 3 wait for each other, in a group that rank 2 is not in.
    EXPECT_THAT(
        [&] {
          world.rank() == 0
              ? world.barrier()
              : void(others.recv(at::ones({1}), 3 - others.rank()));
        },
        throws<CommError>(world.rank() == 0 ? "bad batch" : ""));
    ++woken;
    world.barrier();
  };
  EXPECT_THAT([&] { spawn(4, body, {.timeout = 0ms}); },
              throws<std::out_of_range>("bad batch"));
  EXPECT_EQ(woken, 3);
}

TEST(Spawn, AnInterruptEndsAWaitAndFailsTheGroup) {
  std::atomic<bool> pressed = false;
  std::latch interrupted(1);
  const auto interrupt = [&] {
    if (pressed.exchange(false)) {
      throw std::range_error("Ctrl-C");
    }
  };
  spawn(2,
        [&](Group group) {
          group.barrier();
          if (group.rank() == 0) {
            std::this_thread::sleep_for(50ms);
            pressed = true;
            EXPECT_THROW(group.barrier(), std::range_error);
            interrupted.count_down();
          } else {
            interrupted.wait();
            EXPECT_THAT(
                [&] { group.barrier(); },
                throws<CommError>("rank 0 broke off barrier", "Ctrl-C"));
          }
        },
        {.timeout = 0ms, .interrupt = interrupt});
}

TEST(Spawn, EachRankHasItsOwnGenerator) {
  const auto draw = [](int seed) {
    manual_seed(seed);
    return at::cat({at::rand({50}), at::dropout(at::ones({50}), 0.5, true),
                    at::randperm(50).to(at::kFloat), at::randn({50})});
  };
  const Tensors expected{draw(0), draw(1)};
  const at::Tensor before = at::detail::getDefaultCPUGenerator().get_state();
  spawn(4, [&](Group group) {
    for (int i = 0; i < 20; ++i) {
      EXPECT_TRUE(same(draw(group.rank() % 2), expected[group.rank() % 2]));
    }
  });
  EXPECT_TRUE(same(at::detail::getDefaultCPUGenerator().get_state(), before));
}

TEST(Spawn, ARanksGeneratorCanBeSavedAndRestored) {
  spawn(2, [](Group /*group*/) {
    const at::Tensor saved = default_generator().get_state();
    const at::Tensor drawn = at::rand({9});
    default_generator().set_state(saved);
    EXPECT_TRUE(same(at::rand({9}), drawn));
  });
}

TEST(Spawn, ARankCannotJoinTheLaunchersJob) {
  EXPECT_THAT([] { spawn(2, [](Group /*group*/) { Group::from_env(); }); },
              throws<UsageError>("from_env", "spawn"));
}

TEST(Spawn, SixtyFourRanks) {
  spawn(64, [](Group group) {
    const at::Tensor x = at::full({5000}, group.rank());
    group.all_reduce(x);
    EXPECT_TRUE(same(x, at::full({5000}, 64 * 63 / 2)));
  });
}

TEST(Rendezvous, ReadsSlurmHostLists) {
  EXPECT_EQ(detail::first_host("alpha,beta"), "alpha");
  EXPECT_EQ(detail::first_host("node[03-07,09],other"), "node03");
  EXPECT_EQ(detail::first_host("r[1,2]n[5].cluster"), "r1n5.cluster");
}

TEST(Size, WhatBypassesTheCachesArrivesWholeAtAnyAlignment) {
  for (const Ranks kind : all_kinds()) {
    run_ranks(kind, 2, [](Group group) {
      const std::int64_t count = detail::kUncachedBytes + 77;
      const int rank = group.rank();
      const at::Tensor values = sample(0, 1009, at::kByte).repeat(count / 500);
      const auto part = [&](int from, int to) {
        return values.narrow(0, 1 + 2 * from + to, count);
      };
      const at::Tensor guarded = at::empty({2, count + 8}, at::kByte);
      const Tensors outputs = guarded.narrow(1, 3, count).unbind();
      const auto expect_parts = [&] {
        EXPECT_TRUE(same(outputs[0], part(0, rank)));
        EXPECT_TRUE(same(outputs[1], part(1, rank)));
        EXPECT_TRUE(guarded.slice(1, 0, 3).eq(9).all().item<bool>());
        EXPECT_TRUE(guarded.slice(1, -5).eq(9).all().item<bool>());
      };
      guarded.fill_(9);
      group.all_to_all(outputs, {part(rank, 0), part(rank, 1)});
      expect_parts();
      outputs[1 - rank].zero_();
      const Work sent = group.isend(part(rank, 1 - rank), 1 - rank);
      group.recv(outputs[1 - rank], 1 - rank);
      sent.wait();
      expect_parts();
    });
  }
}

// It needs 10 GiB: run it with --gtest_also_run_disabled_tests.
TEST(Size, DISABLED_PastTwoGibibytes) {
  constexpr std::int64_t kCount = (std::int64_t{1} << 31) + 1000;
  for (const Ranks kind : all_kinds()) {
    run_ranks(kind, kind == Ranks::kTiered ? 3 : 2, [](Group group) {
      const at::Tensor x = at::full({kCount}, group.rank() + 1, at::kByte);
      x[kCount - 1] = 10 * (group.rank() + 1);
      const int sum = group.size() * (group.size() + 1) / 2;
      group.all_reduce(x);
      x.mul_(group.rank() == 1 ? 1 : 0);
      group.broadcast(x, 1);
      EXPECT_EQ(x[kCount - 1].item<int>(), 10 * sum);
      const auto [low, high] = x.slice(0, 0, -1).aminmax();
      EXPECT_EQ(low.item<int>(), sum);
      EXPECT_EQ(high.item<int>(), sum);
    });
  }
}

}  // namespace
}  // namespace costep::testing
