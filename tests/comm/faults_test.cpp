// Killed, frozen and disagreeing ranks.

#include <sys/resource.h>

#include <csignal>

#include "tests/comm/fixture.h"

namespace costep::testing {
namespace {

class Faults : public EveryWorld {
 protected:
  static Ranks kind() { return std::get<0>(GetParam()); }
  static bool one_host() {
    return kind() == Ranks::kThreads || kind() == Ranks::kProcesses;
  }

  /// The last rank calls `odd` and the others `usual`. All must raise.
  static void expect_disagreement(
      const std::function<void(const Group&)>& usual,
      const std::function<void(const Group&)>& odd, const char* one,
      const char* other) {
    run_ranks(kind(), std::get<1>(GetParam()),
              [&](Group group) {
                const int last = group.size() - 1;
                EXPECT_THAT(
                    [&] { (group.rank() == last ? odd : usual)(group); },
                    throws<CommError>("disagree", "rank 0",
                                      c10::str("rank ", last), one, other));
                EXPECT_THAT([&] { group.barrier(); },
                            throws<CommError>("failed earlier", one));
              },
              {.timeout = 1min});
  }
};

TEST_P(Faults, DifferentLengths) {
  expect_disagreement([](const Group& g) { g.all_reduce(at::ones({5})); },
                      [](const Group& g) { g.all_reduce(at::ones({70000})); },
                      "5 elements", "70000 elements");
}

TEST_P(Faults, DifferentDtypes) {
  expect_disagreement(
      [](const Group& g) { g.all_reduce(at::ones({5})); },
      [](const Group& g) { g.all_reduce(at::ones({5}, at::kInt)); }, "Float",
      "Int");
}

TEST_P(Faults, DifferentReductions) {
  expect_disagreement(
      [](const Group& g) { g.all_reduce(at::ones({5})); },
      [](const Group& g) { g.all_reduce(at::ones({5}), ReduceOp::kMax); },
      "sum", "max");
}

TEST_P(Faults, AnAverageAndASum) {
  expect_disagreement(
      [](const Group& g) { g.all_reduce(at::ones({5000})); },
      [](const Group& g) { g.all_reduce(at::ones({5000}), ReduceOp::kAvg); },
      "sum", "avg");
}

// Both calls are well known, and the data of the usual one has already started.
TEST_P(Faults, OneRankLeavesARepeatedSequence) {
  const std::function<void(const Group&)> reduce = [](const Group& g) {
    g.all_reduce(at::ones({5000}));
  };
  const std::function<void(const Group&)> trade = [](const Group& g) {
    g.all_to_all_single(at::empty({g.size(), 700}), at::ones({g.size(), 700}));
  };
  for (const auto& calls :
       {std::pair(reduce, trade), std::pair(trade, reduce)}) {
    const auto after_three_steps = [&](const auto& last) {
      return [&](const Group& g) {
        for (int step = 0; step < 3; ++step) {
          calls.first(g);
          calls.second(g);
        }
        last(g);
      };
    };
    expect_disagreement(after_three_steps(calls.first),
                        after_three_steps(calls.second), "all_reduce",
                        "all_to_all");
  }
}

TEST_P(Faults, DifferentCalls) {
  expect_disagreement([](const Group& g) { g.broadcast(at::ones({5}), 0); },
                      [](const Group& g) { g.barrier(); }, "broadcast",
                      "barrier");
}

TEST_P(Faults, DifferentRoots) {
  expect_disagreement([](const Group& g) { g.reduce(at::ones({5}), 0); },
                      [](const Group& g) { g.reduce(at::ones({5}), 1); },
                      "root 0", "root 1");
}

TEST_P(Faults, DifferentSplits) {
  const auto with_first = [](std::int64_t count) {
    return [count](const Group& g) {
      g.all_to_all(
          each_rank(g, [&](int r) { return at::empty({r == 0 ? count : 2}); }),
          each_rank(g, [](int) { return at::ones({2}); }));
    };
  };
  expect_disagreement(with_first(2), with_first(3), "sends 2 elements",
                      "expects 3 elements");
}

TEST_P(Faults, DifferentLists) {
  expect_disagreement(
      [](const Group& g) {
        g.all_reduce_coalesced({at::ones({2}), at::ones({3})});
      },
      [](const Group& g) {
        g.all_reduce_coalesced({at::ones({3}), at::ones({2})});
      },
      "all_reduce", "shape");
}

TEST_P(Faults, AMessageThatDiffersFromItsReceive) {
  const std::vector<std::pair<std::int64_t, at::ScalarType>> receives{
      {4, at::kFloat}, {100000, at::kInt}, {100001, at::kFloat}};
  for (const auto& receive : receives) {
    on_ranks([&](const Group& group) {
      const auto exchange = [&] {
        if (group.rank() == 0) {
          group.send(at::ones({100000}), 1, 7);
        } else if (group.rank() == 1) {
          EXPECT_THAT(
              [&] {
                group.recv(at::ones({receive.first}, receive.second),
                           Group::kAnySource, 7);
              },
              throws<CommError>(
                  "tag 7", "rank 0 sends 100000 elements of Float",
                  c10::str("expects ", receive.first, " of ", receive.second)));
        }
        group.barrier();
      };
      EXPECT_THROW(exchange(), CommError);
    });
  }
}

// The group has no timeout, so only noticing the death can end these waits.
TEST_P(Faults, AKilledRankIsReported) {
  for (const bool message : {false, true}) {
    run_ranks(
        kind(), std::get<1>(GetParam()),
        [&](Group group) {
          const int last = group.size() - 1;
          if (group.rank() == last) {
            std::this_thread::sleep_for(50ms);  // until the others have joined
            if (kind() != Ranks::kThreads) {
              raise(SIGKILL);
            }
            return;
          }
          EXPECT_THAT(
              [&] {
                message ? void(group.recv(at::ones({3}), last))
                        : group.all_reduce(at::ones({3}));
              },
              throws<CommError>(one_host() ? c10::str("rank ", last, " has")
                                           : "failed on rank"));
        },
        {.timeout = 0ms});
  }
}

TEST_P(Faults, AFrozenRankIsNamedAtTheTimeout) {
  auto* raised = static_cast<std::atomic<int>*>(mmap(
      nullptr, 64, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  on_ranks([&](Group group) {
    const int last = group.size() - 1;
    group.set_timeout(200ms);
    const auto call = [&] { group.all_reduce(at::ones({3})); };
    if (group.rank() == last) {
      while (*raised < last) {
        std::this_thread::sleep_for(5ms);
      }
      EXPECT_THROW(call(), CommError);
      return;
    }
    EXPECT_THAT(
        call, throws<CommError>(
                  "all_reduce (call 1)",
                  one_host()
                      ? c10::str("0.2 s in all_reduce (call 1) for rank ", last)
                      : ""));
    ++*raised;
  });
  munmap(raised, 64);
}

TEST_P(Faults, AnAbortWakesEveryRank) {
  on_ranks([](Group group) {
    group.set_timeout(0ms);
    if (group.rank() == 0) {
      std::this_thread::sleep_for(50ms);
      group.abort("no more data");
    }
    EXPECT_THAT(
        [&] { group.async([](const Group& g) { g.barrier(); }).wait(); },
        throws<CommError>(one_host() ? "no more data" : "barrier"));
  });
}

INSTANTIATE_TEST_SUITE_P(, Faults, every_world({2, 3, 4, 8}), world_name);

#ifndef __SANITIZE_THREAD__

TEST(ProcessFaults, AllRaiseIfOneCannotCreateSharedMemory) {
  for (const int poor : {0, 1}) {
    fork_ranks(3, [&](const detail::Store& store, int rank) {
      if (rank == poor) {
        const rlimit small{1 << 16, 1 << 16};
        setrlimit(RLIMIT_FSIZE, &small);
      }
      EXPECT_THAT(
          [&] {
            Group(detail::GroupState::connect(store, rank, 3, {}, {}))
                .allocate(1 << 20);
          },
          throws<CommError>(c10::str("rank ", poor), "shared memory"));
    });
  }
}

TEST(ProcessFaults, ADeathIsSeenThoughAForkedChildLivesOn) {
  std::array<int, 2> hold{};
  ASSERT_EQ(pipe(hold.data()), 0);
  run_ranks(Ranks::kProcesses, 2,
            [&](Group group) {
              close(hold[1]);
              if (group.rank() == 1) {
                if (fork() == 0) {
                  group = {};  // which must not look like the parent leaving
                  char byte = 0;
                  _exit(static_cast<int>(read(hold[0], &byte, 1)));
                }
                std::this_thread::sleep_for(100ms);
                raise(SIGKILL);
              }
              EXPECT_THAT([&] { group.barrier(); },
                          throws<CommError>("the process of rank 1 has ended"));
            },
            {.timeout = 0ms});
  close(hold[0]);
  close(hold[1]);
}

TEST(ProcessFaults, ADeathDuringASplitIsReported) {
  run_ranks(Ranks::kProcesses, 2,
            [](Group group) {
              if (group.rank() == 1) {
                raise(SIGKILL);
              }
              EXPECT_THAT([&] { group.duplicate(); },
                          throws<CommError>("rank 1"));
            },
            {.timeout = 0ms});
}

TEST(ProcessFaults, ARankThatNeverJoinsIsNamed) {
  fork_ranks(2, [](const detail::Store& store, int rank) {
    EXPECT_THAT(
        [&] {
          detail::GroupState::connect(store, rank, 3, {.timeout = 1s}, {});
        },
        throws<CommError>("for rank 2 to join"));
  });
}

#endif

TEST(MessageFaults, BothSidesOfAMismatchAreNamed) {
  spawn(2, [](Group group) {
    const auto exchange = [&] {
      group.rank() == 0 ? group.send(at::ones({4}), 1, 7)
                        : void(group.recv(at::ones({5}), 0, 7));
      group.barrier();
    };
    EXPECT_THAT(exchange, throws<CommError>("tag 7", "rank 0 sends 4",
                                            "rank 1, which expects 5"));
  });
}

TEST(MessageFaults, AReceiveTimesOut) {
  spawn(2, [](Group group) {
    if (group.rank() == 0) {
      group.set_timeout(100ms);
    }
    EXPECT_THAT([&] { group.recv(at::ones({1}), 1 - group.rank(), 3); },
                throws<CommError>(
                    "rank 0 waited 0.1 s in a receive from rank 1 with tag 3"));
  });
}

}  // namespace
}  // namespace costep::testing
