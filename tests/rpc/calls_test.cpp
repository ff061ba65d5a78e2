#include <ATen/TensorOperators.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include <fstream>
#include <map>

#include "tests/rpc/support.h"

namespace costep::rpc::test {
namespace {

struct Sample {
  std::string name;
  std::optional<int> count;
  std::map<std::string, std::vector<double>> scores;
  std::pair<bool, uint64_t> flag;

  auto fields() { return std::tie(name, count, scores, flag); }
  bool operator==(const Sample&) const = default;
};

Functions basics() {
  Functions functions;
  functions.add("add", [](const Tensor& a, double b) { return a + b; });
  functions.add("echo", [](Tensor tensor) { return tensor; });
  functions.add("sample", [](Sample sample) { return sample; });
  functions.add("byte", [](uint8_t value) { return value; });
  functions.add("name", [](Agent& agent) { return agent.worker_info().name; });
  functions.add("grad_mode", [] { return c10::GradMode::is_enabled(); });
  functions.add("throw", [] { throw std::out_of_range("no such row"); });
  functions.add("relay", [](Agent& agent, int to, const std::string& function) {
    agent.rpc_sync(to, function);
  });
  functions.add("bounce", [](Agent& agent, int hops) -> int {
    const int other = 1 - agent.worker_info().id;
    return hops == 0 ? 0 : 1 + agent.rpc_sync<int>(other, "bounce", hops - 1);
  });
  return functions;
}

TEST(Calls, AnErrorThatNobodyReadsIsLogged) {
  ::testing::internal::CaptureStderr();
  {
    const Job job(2, basics());
    EXPECT_THROW(job[0].rpc_sync(1, "throw"), RemoteError);
    job[0].rpc_async(1, "throw").then([](const Future<void>& done) {
      done.wait();
    });
    job.shutdown();
  }
  const std::string log = ::testing::internal::GetCapturedStderr();
  EXPECT_THAT(log,
              AllOf(HasSubstr("dropped unread"), HasSubstr("no such row")));
  EXPECT_EQ(log.find("dropped unread"), log.rfind("dropped unread"));
}

TEST(Calls, ThreadWorkersCallEachOtherAndThemselves) {
  spawn(3, basics(), [](Agent& agent) {
    for (const WorkerInfo& worker : agent.workers()) {
      const std::string name = "worker" + std::to_string(worker.id);
      EXPECT_EQ(agent.rpc_sync<std::string>(worker.id, "name"), name);
      EXPECT_EQ(agent.rpc_sync<std::string>(name, "name"), name);
      const Tensor x = distinct({200, 200});
      EXPECT_TRUE(agent.rpc_sync<Tensor>(worker, "add", x, 2).equal(x + 2));
    }
  });
}

TEST(Calls, StructuredValuesTravel) {
  const Job job(2, basics());
  const Sample sample{"a", {}, {{"x", {1.5, 2}}, {"y", {}}}, {true, ~0ULL}};
  EXPECT_EQ(job[0].rpc_sync<Sample>(1, "sample", sample), sample);
  EXPECT_FALSE(job[0].rpc_sync<Tensor>(1, "echo", Tensor()).defined());
}

TEST(Calls, MistakesAreNamed) {
  const Job job(2, basics());
  Agent& agent = job[0];
  EXPECT_THAT([&] { agent.rpc_sync("nobody", "name"); },
              fails_with<UsageError>("'nobody'", "'worker1'"));
  EXPECT_THAT([&] { agent.rpc_sync(2, "name"); },
              fails_with<UsageError>("rank 2"));
  EXPECT_THAT([&] { agent.rpc_sync({1, -1s}, "name"); },
              fails_with<UsageError>("timeout"));
  EXPECT_THAT([&] { agent.rpc_sync(1, "ad"); },
              fails_with<RemoteError>("'ad'", "add, bounce"));
  EXPECT_THAT([&] { agent.rpc_sync(1, "add", distinct({1}), "two"); },
              fails_with<RemoteError>("argument 2", "a float", "a string"));
  EXPECT_THAT([&] { agent.rpc_sync(1, "add", distinct({1})); },
              fails_with<RemoteError>("argument 2", "no more"));
  EXPECT_THAT([&] { agent.rpc_sync(1, "name", 1); },
              fails_with<RemoteError>("too many"));
  EXPECT_THAT([&] { agent.rpc_sync(1, "byte", 256); },
              fails_with<RemoteError>("256", "8 bits"));
  EXPECT_THAT([&] { agent.rpc_sync<int>(1, "name"); },
              fails_with<UsageError>("an integer", "a string"));
  EXPECT_THAT([&] { agent.rpc_sync(1, "echo", at::zeros({1}, at::kMeta)); },
              fails_with<UsageError>("only CPU and GPU tensors"));
  EXPECT_THAT([] { basics().add("add", [] {}); },
              fails_with<UsageError>("already"));
  EXPECT_TRUE(job.drains());
}

TEST(Calls, AnExceptionKeepsItsOriginThroughARelay) {
  const Job job(3, basics());
  try {
    job[0].rpc_sync(1, "relay", 2, "throw");
    FAIL();
  } catch (const RemoteError& error) {
    EXPECT_EQ(error.failure().type, "std::out_of_range");
    EXPECT_EQ(error.failure().message, "no such row");
    EXPECT_EQ(error.failure().worker, "worker2");
  }
}

TEST(Calls, TheCalleeHasTheCallersGradMode) {
  const Job job(2, basics());
  for (const bool enabled : {false, true}) {
    const c10::AutoGradMode mode(enabled);
    EXPECT_EQ(job[0].rpc_sync<bool>(1, "grad_mode"), enabled);
  }
}

TEST(Calls, BlockingCallsNestFarDeeperThanThePool) {
  const Job job(2, basics(), {.num_worker_threads = 2});
  std::vector<Future<int>> chains;
  chains.reserve(8);
  for (int i = 0; i < 8; ++i) {
    chains.push_back(job[i % 2].rpc_async<int>(1, "bounce", 100 + i));
  }
  for (int i = 0; i < 8; ++i) {
    EXPECT_EQ(chains[i].wait(), 100 + i);
  }
}

TEST(Calls, AFunctionThatReturnsAFutureHoldsNoThread) {
  const Promise<int> promise;
  std::atomic<int> calls = 0;
  Functions functions;
  functions.add("later", [&](int add) {
    ++calls;
    return promise.get_future().then(
        [add](const Future<int>& base) { return base.wait() + add; });
  });
  functions.add("never", [] { return Promise<int>().get_future(); });
  const Job job(2, functions, {.num_worker_threads = 1});
  const auto first = job[0].rpc_async<int>(1, "later", 1);
  const auto second = job[0].remote<int>(1, "later", 2);
  ASSERT_TRUE(eventually([&] { return calls == 2; }));
  EXPECT_FALSE(first.done());
  promise.set_value(10);
  EXPECT_EQ(first.wait(), 11);
  EXPECT_EQ(second.to_here(), 12);
  EXPECT_THAT([&] { job[0].rpc_sync(1, "never"); },
              fails_with<RemoteError>("dropped"));
}

TEST(Calls, CallbacksMayBlockOnFurtherCalls) {
  const Job job(2, basics(), {.num_worker_threads = 1});
  const auto count = [&](const Future<int>& first) {
    return job[0]
        .rpc_async<int>(1, "bounce", 4)
        .then(
            [&](const Future<int>& next) { return first.wait() + next.wait(); })
        .wait();
  };
  EXPECT_EQ(job[0].rpc_async<int>(1, "bounce", 3).then(count).wait(), 7);
}

TEST(Calls, TimeoutsAreByDefaultOrByCall) {
  Latch latch;
  Functions functions;
  functions.add("wait", [&] { latch.pass(); });
  const Job job(2, functions, {.rpc_timeout = 0.1s});
  const auto unlimited = job[0].rpc_async({1, 0s}, "wait");
  EXPECT_THAT([&] { job[0].rpc_sync(1, "wait"); },
              fails_with<TimeoutError>("wait", "'worker1'", "0.1 s"));
  EXPECT_THAT([&] { job[0].rpc_sync({1, 0.2s}, "wait"); },
              fails_with<TimeoutError>("0.2 s"));
  latch.open();
  EXPECT_NO_THROW(unlimited.wait());
  EXPECT_TRUE(job.drains());
}

TEST(Calls, AFastSenderIsHeldBack) {
  Latch latch;
  Functions functions = basics();
  functions.add("wait", [&](const Tensor&) { latch.pass(); });
  const Job job(2, functions,
                {.num_worker_threads = 1, .max_queued_bytes = 1 << 20});
  const Tensor quarter = distinct({1 << 16});
  std::vector<Future<void>> accepted;
  accepted.push_back(job[0].rpc_async(1, "wait", quarter));
  ASSERT_TRUE(eventually([&] { return latch.arrivals == 1; }));
  for (int i = 0; i < 4; ++i) {
    accepted.push_back(job[0].rpc_async(1, "wait", quarter));
  }
  EXPECT_THAT([&] { job[0].rpc_sync({1, 0.2s}, "wait", quarter); },
              fails_with<TimeoutError>("queue stayed full"));
  // Nested calls and replies pass a full queue.
  EXPECT_NO_THROW(job[0].rpc_sync(0, "relay", 1, "name"));
  latch.open();
  for (int i = 0; i < 100; ++i) {
    accepted.push_back(job[0].rpc_async(1, "wait", quarter));
  }
  for (const auto& future : accepted) {
    future.wait();
  }
  EXPECT_EQ(latch.arrivals, 105);
}

TEST(Calls, OneSendersCallsStartInOrderWhateverTheirSize) {
  std::vector<int> order;
  Functions functions;
  functions.add(
      "note", [&](int number, const std::string&) { order.push_back(number); });
  const Job job(2, functions, {.num_worker_threads = 1});
  std::vector<int> expected(3000);
  for (int i = 0; i < std::ssize(expected); ++i) {
    expected[i] = i;
    job[0].rpc_async(1, "note", i, std::string(i % 7 == 0 ? i * 100 : 9, 'x'));
  }
  job.shutdown();
  EXPECT_EQ(order, expected);
}

int shared_mappings() {
  std::ifstream maps("/proc/self/maps");
  int count = 0;
  for (std::string line; std::getline(maps, line);) {
    count += line.find("memfd:costep") != std::string::npos ? 1 : 0;
  }
  return count;
}

TEST(Calls, SharedBlocksAreReusedThenReturnedButNeverWhileHeld) {
  const Job job(2, basics());
  const int before = shared_mappings();
  Tensor x = distinct({1 << 18});
  const Tensor original = x.clone();
  Tensor kept = job[0].rpc_sync<Tensor>(1, "echo", x);
  for (int i = 0; i < 50; ++i) {
    const Tensor sent = x.clone();
    const auto echo = job[0].rpc_async<Tensor>(1, "echo", x);
    x += 1;  // The call has its own copy already.
    ASSERT_TRUE(echo.wait().equal(sent));
  }
  EXPECT_GT(shared_mappings(), before);
  EXPECT_LT(shared_mappings(), before + 40);
  // The receiver maps a block twice: shared, and in private for a fork.
  EXPECT_TRUE(eventually([&] { return shared_mappings() == before + 2; }));
  EXPECT_TRUE(kept.equal(original));
  kept.resize_({1 << 19});
  EXPECT_TRUE(kept.narrow(0, 0, 1 << 18).equal(original));
  EXPECT_EQ(shared_mappings(), before);
}

}  // namespace
}  // namespace costep::rpc::test
