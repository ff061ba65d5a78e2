#include "costep/rpc/autograd.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/rand.h>

#include "tests/rpc/unruly_network.h"

namespace costep::rpc::test {
namespace {

Tensor random_leaf() { return at::rand({3}, at::kDouble).requires_grad_(); }

/// A random program in which workers combine tensors with their own weights and
/// hand parts of the work on. With no agent, one thread does it all.
class Program {
 public:
  static constexpr int kWorkers = 4;

  Program() {
    for (int rank = 0; rank < kWorkers; ++rank) {
      weights.push_back(random_leaf());
    }
    functions.add("block", [this](Agent& agent, std::vector<Tensor> pool,
                                  unsigned seed, int depth) {
      return block(&agent, agent.worker_info().id, std::move(pool), seed,
                   depth);
    });
  }

  /// Returns two tensors, of which the caller may use one, both or neither.
  std::vector<Tensor> block(Agent* agent, int rank, std::vector<Tensor> pool,
                            unsigned seed, int depth) const {
    std::mt19937 random(seed);
    const auto pick = [&] { return pool[random() % pool.size()]; };
    pool.push_back(weights[rank]);
    for (int step = 0; step < 6; ++step) {
      const Tensor a = pick();
      const Tensor b = pick();
      const unsigned action = random() % (depth > 0 ? 4 : 2);
      const int to = random() % kWorkers;
      const unsigned next = random();
      const std::vector<Tensor> inputs{a, b};
      std::vector<Tensor> results;
      if (action < 2) {
        results = {action == 0 ? (a * b).tanh() : a + b.sin()};
      } else if (agent == nullptr) {
        results = block(nullptr, to, inputs, next, depth - 1);
      } else if (action == 2) {
        results = agent->rpc_sync<std::vector<Tensor>>(to, "block", inputs,
                                                       next, depth - 1);
      } else {
        results = agent
                      ->remote<std::vector<Tensor>>(to, "block", inputs, next,
                                                    depth - 1)
                      .to_here();
      }
      pool.insert(pool.end(), results.begin(), results.end());
    }
    return {pool.back(), pick()};
  }

  std::vector<Tensor> weights;
  Functions functions;
};

// A worker that the context never reached has no gradients.
Tensor gradient_on(const Agent& agent, uint64_t context, const Tensor& leaf) {
  try {
    return autograd::get_gradients(agent, context)[leaf];
  } catch (const UsageError&) {
    return {};
  }
}

TEST(Autograd, RandomGraphsMatchLocalAutogradOnAnUnrulyNetwork) {
  const Program program;
  UnrulyNetwork network(Program::kWorkers, /*seed=*/1);
  const Job job = network.start(program.functions);
  int compared = 0;
  for (unsigned seed = 0; seed < 80; ++seed) {
    SCOPED_TRACE(seed);
    const Tensor input = random_leaf();
    const auto loss = [&](Agent* agent) {
      return program.block(agent, 0, {input}, seed, /*depth=*/2)[0].sum();
    };
    const autograd::Context context(job[0]);
    autograd::backward(job[0], context.id(), {loss(&job[0])});
    loss(nullptr).backward();
    for (int rank = 0; rank <= Program::kWorkers; ++rank) {
      const Tensor& leaf = rank < job.size() ? program.weights[rank] : input;
      const Tensor got =
          gradient_on(job[rank % job.size()], context.id(), leaf);
      ASSERT_EQ(got.defined(), leaf.grad().defined()) << rank;
      if (got.defined()) {
        EXPECT_TRUE(got.allclose(leaf.grad(), 1e-12, 1e-12)) << rank;
        ++compared;
      }
      leaf.mutable_grad().reset();
    }
  }
  EXPECT_GT(compared, 100);
  EXPECT_TRUE(job.drains());
}

TEST(Autograd, EachNodeOfThirtyDiamondsRunsOnce) {
  std::atomic<int> runs = 0;
  Functions functions;
  functions.add("half", [&](const Tensor& x) {
    Tensor half = x / 2;
    half.register_hook([&](const Tensor&) { ++runs; });
    return half;
  });
  const Job job(3, functions);
  const Tensor x = random_leaf();
  const autograd::Context context(job[0]);
  Tensor y = x;
  for (int i = 0; i < 30; ++i) {
    const auto left = job[0].rpc_async<Tensor>(1, "half", y);
    y = job[0].rpc_sync<Tensor>(2, "half", y) + left.wait();
    y.register_hook([&](const Tensor&) { ++runs; });
  }
  autograd::backward(job[0], context.id(), {y.sum()});
  EXPECT_EQ(runs, 90);
  EXPECT_TRUE(gradient_on(job[0], context.id(), x).eq(1).all().item<bool>());
  EXPECT_FALSE(x.grad().defined());
}

TEST(Autograd, BranchesOnDifferentWorkersRunAtOnce) {
  std::atomic<int> arrived = 0;
  Functions functions;
  functions.add("branch", [&] {
    Tensor y = random_leaf() * 2;
    y.register_hook([&](const Tensor&) {
      ++arrived;
      EXPECT_TRUE(eventually([&] { return arrived == 2; }));
    });
    return y.sum();
  });
  const Job job(3, functions);
  const autograd::Context context(job[0]);
  autograd::backward(job[0], context.id(),
                     {job[0].rpc_sync<Tensor>(1, "branch"),
                      job[0].rpc_sync<Tensor>(2, "branch")});
  EXPECT_EQ(arrived, 2);
}

Functions relays() {
  Functions functions;
  // Doubles `x` on each worker of the route, from its end.
  functions.add("through",
                [](Agent& agent, const Tensor& x, std::vector<int> route) {
                  if (route.empty()) {
                    return x * 2;
                  }
                  const int next = route.back();
                  route.pop_back();
                  return agent.rpc_sync<Tensor>(next, "through", x * 2, route);
                });
  return functions;
}

TEST(Autograd, ADeathFailsThePassAndTheContextIsStillFreed) {
  for (const int victim : {1, 2}) {
    const Job job(3, relays());
    {
      const autograd::Context context(job[0]);
      const auto y =
          job[0].rpc_sync<Tensor>(1, "through", random_leaf(), std::vector{2});
      job[victim].shutdown(/*graceful=*/false);
      EXPECT_THAT([&] { autograd::backward(job[0], context.id(), {y.sum()}); },
                  fails_with<std::runtime_error>(c10::str("worker", victim),
                                                 "has shut down"));
      EXPECT_EQ(job[3 - victim].statistics().contexts, 1);
    }
    EXPECT_TRUE(job.drains());
  }
}

TEST(Autograd, TheContextOfADeadCreatorIsFreed) {
  const Job job(3, relays());
  const autograd::Context context(job[0]);
  job[0].rpc_sync(1, "through", random_leaf(), std::vector{2, 1, 2});
  EXPECT_EQ(job[2].statistics().contexts, 1);
  job[0].shutdown(/*graceful=*/false);
  EXPECT_TRUE(eventually([&] {
    return job[1].statistics().contexts + job[2].statistics().contexts == 0;
  }));
}

TEST(Autograd, ContextsThatCloseWithCallsInFlightAreFreed) {
  for (unsigned seed = 0; seed < 10; ++seed) {
    std::mt19937 random(seed);
    UnrulyNetwork network(4, seed);
    const Job job = network.start(relays());
    for (int i = 0; i < 20; ++i) {
      const Agent& agent = job[i % 3];
      const autograd::Context context(agent);
      for (int call = 0; call < 3; ++call) {
        std::vector<int> route(random() % 4);
        std::ranges::generate(route, [&] { return random() % 4; });
        agent.rpc_async(route.empty() ? 3 : 1, "through", random_leaf(), route);
      }
      if (i == 10 && seed % 2 == 1) {
        job[3].shutdown(/*graceful=*/false);
      }
    }
    ASSERT_TRUE(job.drains()) << seed;
  }
}

}  // namespace
}  // namespace costep::rpc::test
