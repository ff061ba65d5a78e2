#include "tests/rpc/unruly_network.h"

namespace costep::rpc::test {
namespace {

/// "hop" starts a chain of calls that no one waits for.
Functions chains(std::atomic<int>& hops) {
  Functions functions;
  functions.add("hop", [&](Agent& agent, int left) {
    if (left > 0) {
      const int next = (agent.worker_info().id + left) % agent.workers().size();
      agent.rpc_async(next, "hop", left - 1);
    }
    ++hops;
  });
  return functions;
}

TEST(Shutdown, WaitsForCallsThatNoOneWaitsFor) {
  for (unsigned seed = 0; seed < 10; ++seed) {
    std::atomic<int> hops = 0;
    UnrulyNetwork network(3, seed);
    network.orderly_exits = true;
    const Job job = network.start(chains(hops));
    job[0].rpc_async(1, "hop", 29);
    job[2].rpc_async(2, "hop", 9);
    job.shutdown();
    EXPECT_EQ(hops, 40);
  }
}

TEST(Shutdown, CanBeFollowedByANewStartOnTheSameStore) {
  std::atomic<int> hops = 0;
  const auto store = costep::detail::Store::in_memory();
  on_threads(3, [&](int rank) {
    for (int round = 0; round < 5; ++round) {
      Agent agent(detail::join_job("", chains(hops), {},
                                   costep::detail::Rendezvous{store, rank, 3}));
      agent.rpc_async(0, "hop", 9);
      EXPECT_NO_THROW(agent.shutdown());
      EXPECT_THAT([&] { agent.rpc_sync(0, "hop", 0); },
                  fails_with<UsageError>("has shut down"));
    }
  });
  EXPECT_EQ(hops, 150);
}

TEST(Shutdown, ALeaverFailsItsCallsAndTheOthersGoOn) {
  Latch latch;
  std::atomic<int> hops = 0;
  Functions functions = chains(hops);
  functions.add("wait", [&] { latch.pass(); });
  const Job job(3, functions);
  const auto inbound = job[0].rpc_async(2, "wait");
  const auto outbound = job[2].rpc_async(0, "wait");
  ASSERT_TRUE(eventually([&] { return latch.arrivals == 2; }));
  job[2].shutdown(/*graceful=*/false);
  const auto gone = fails_with<CommError>("'worker2'", "has shut down");
  EXPECT_THAT([&] { inbound.wait(); }, gone);
  EXPECT_THAT([&] { outbound.wait(); }, gone);
  EXPECT_THAT([&] { job[0].rpc_sync(2, "hop", 0); }, gone);
  EXPECT_NO_THROW(job[0].rpc_sync(1, "hop", 0));
  latch.open();
  on_threads(
      2, [&](int rank) { EXPECT_THAT([&] { job[rank].shutdown(); }, gone); });
}

TEST(Shutdown, HasATimeout) {
  const Job job(2, {});
  EXPECT_THAT([&] { job[0].shutdown(true, 0.1s); },
              fails_with<TimeoutError>("'worker1'"));
}

TEST(Shutdown, AGracefulOneIsCutShortByAnAbruptOne) {
  std::atomic<int> polls = 0;
  const Job job(2, {}, {.interrupt = [&] { ++polls; }});
  polls = 0;
  const std::jthread waiter([&] {
    EXPECT_THAT([&] { job[0].shutdown(); }, fails_with<CommError>("shut down"));
  });
  ASSERT_TRUE(eventually([&] { return polls > 0; }));
  EXPECT_THAT([&] { job[0].shutdown(); }, fails_with<UsageError>("already"));
  job[0].shutdown(/*graceful=*/false);
}

TEST(Shutdown, CannotBeGracefulInsideACall) {
  Functions functions;
  functions.add("stop", [](Agent& agent) { agent.shutdown(); });
  const Job job(2, functions);
  EXPECT_THAT([&] { job[0].rpc_sync(1, "stop"); },
              fails_with<RemoteError>("graceful"));
  job.shutdown();
}

TEST(Shutdown, HandlesOutliveTheirAgent) {
  Functions functions;
  functions.add("one", [] { return 1; });
  std::optional<Job> job(std::in_place, 2, functions);
  const auto borrowed = (*job)[0].remote<int>(1, "one");
  const RRef<int> owned((*job)[0], 2);
  const auto future = (*job)[0].rpc_async<int>(1, "one");
  job->shutdown();
  job.reset();
  EXPECT_EQ(future.wait(), 1);
  EXPECT_EQ(owned.local_value(), 2);
  EXPECT_THAT([&] { borrowed.to_here(); }, fails_with<UsageError>("shut down"));
}

TEST(Spawn, RethrowsTheCauseAndNotItsEffects) {
  const auto main = [](Agent& agent) {
    if (agent.worker_info().id == 1) {
      throw std::logic_error("the cause");
    }
  };
  EXPECT_THAT([&] { spawn(3, {}, main); },
              fails_with<std::logic_error>("the cause"));
}

TEST(StartUp, BadArgumentsAreNamed) {
  const auto start = [](const std::string& name, int rank, int size,
                        const AgentOptions& options) {
    return [=] {
      detail::join_job(name, {}, options,
                       costep::detail::Rendezvous{
                           costep::detail::Store::in_memory(), rank, size});
    };
  };
  EXPECT_THAT(start("a b", 0, 1, {}), fails_with<UsageError>("'a b'"));
  EXPECT_THAT(start("a", 2, 2, {}), fails_with<UsageError>("rank 2"));
  EXPECT_THAT(start("a", 0, 1, {.num_worker_threads = 0}),
              fails_with<UsageError>("num_worker_threads"));
  EXPECT_THAT(start("a", 0, 2, {.init_timeout = 0.1s}),
              fails_with<CommError>("rank 1"));

  const auto store = costep::detail::Store::in_memory();
  on_threads(2, [&](int rank) {
    const costep::detail::Rendezvous rendezvous{store, rank, 2};
    EXPECT_THAT([&] { detail::join_job("twin", {}, {}, rendezvous); },
                fails_with<UsageError>("unique", "'twin'"));
  });
}

}  // namespace
}  // namespace costep::rpc::test
