#include <ATen/Parallel.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/zeros.h>

#include "costep/rpc/distributed_optimizer.h"
#include "costep/rpc/remote_module.h"
#include "examples/lion.h"
#include "tests/rpc/support.h"

namespace costep::rpc::test {
namespace {

using Ref = RRef<Tensor>;

Tensor leaf_like(const Tensor& tensor) {
  return tensor.detach().clone().requires_grad_();
}

Tensor lookup(const Tensor& table, bool sparse) {
  return at::embedding(table, at::arange(2), -1, false, sparse);
}

Tensor use_weight(const std::string& how, const Tensor& x, const Tensor& w) {
  return how == "linear"     ? at::linear(x, w)
         : how == "matmul"   ? x.matmul(w)
         : how == "multiply" ? x * w
                             : at::layer_norm(x, w.sizes(), w);
}

Functions ownership() {
  Functions functions;
  functions.add("leaf", leaf_like);
  functions.add("lookup", [](const Ref& table, bool sparse) {
    return lookup(table.local_value(), sparse);
  });
  functions.add("use",
                [](const Ref& w, const std::string& how, const Tensor& x) {
                  return use_weight(how, x, w.local_value());
                });
  return functions;
}

/// One step that takes the optimizer's rate from each element of `weight`.
void step_down(const Agent& agent, const DistributedOptimizer& optimizer,
               const Ref& weight) {
  const autograd::Context context(agent);
  autograd::backward(agent, context.id(), {weight.to_here().sum()});
  optimizer.step(context.id());
}

TEST(DistributedOptimizer, ItsClippingServesEachGroupThatSetsNone) {
  const Job job(2, ownership());
  const auto a = job[0].remote<Tensor>(1, "leaf", at::zeros({1}));
  const auto b = job[0].remote<Tensor>(1, "leaf", at::zeros({1}));
  DistributedOptimizer optimizer({a}, SGD{.lr = 1}, {.max_grad_norm = 1});
  optimizer.add_param_group({{b}, SGD{.lr = 1}, 2.5});
  EXPECT_EQ(optimizer.num_groups(), 2);
  const Tensor own = leaf_like(at::ones({1}));
  const autograd::Context context(job[0]);
  EXPECT_TRUE(optimizer.step(context).skipped);
  context.backward({3 * a.to_here() + 4 * b.to_here() + 7 * own});
  EXPECT_EQ(context.gradients().at(own).item<float>(), 7);
  EXPECT_EQ(optimizer.step(context).grad_norm, 5);
  EXPECT_NEAR(a.to_here().item<float>(), -0.6, 1e-5);
  EXPECT_NEAR(b.to_here().item<float>(), -2, 1e-5);
}

TEST(RemoteModule, IsCalledLikeAModuleAndTakesSizes) {
  struct Reshape {
    static Tensor forward(const Tensor& x, const std::vector<int64_t>& sizes) {
      return x.reshape(sizes);
    }
    static std::vector<Tensor> parameters(bool) { return {}; }
    static void train(bool) {}
  };
  Functions functions;
  add_module<Tensor(const Tensor&, const std::vector<int64_t>&)>(
      functions, "reshape", [] { return std::make_shared<Reshape>(); });
  const Job job(2, functions);
  const RemoteModule reshape(job[0], job[0].size() - 1, "reshape");
  EXPECT_EQ(reshape.owner().id, job[1].rank());
  const Tensor expected = distinct({2, 3});
  EXPECT_TRUE(reshape(distinct({6}), expected.sizes()).equal(expected));
}

struct Patient : Lion {
  int warm_up = 0;
};

struct Impostor : Lion {
  static constexpr const char* kName = "SGD";
};

struct Assorted : Lion {
  std::optional<int> limit;
  std::string label;
  std::array<float, 3> weights;
};

static_assert(detail::count_members<Assorted>() == 4 + 5);

TEST(DistributedOptimizer, ARuleThatWouldNotArriveWholeIsRefused) {
  EXPECT_THAT([] { Functions().add_rule(Patient{}); },
              fails_with<UsageError>("'Lion'", "does not list"));
  EXPECT_THAT([] { DistributedOptimizer(std::vector<Ref>(), Impostor{}); },
              fails_with<UsageError>("'SGD'", "another kName"));
}

TEST(DistributedOptimizer, EveryRuleOverThreeOwnersMatchesLocalTraining) {
  const Job job(3, ownership().add_rule(Lion{}));
  std::vector<AnyRule> rules{Lion{}};
  std::ranges::transform(AnyRule::names(), std::back_inserter(rules),
                         [](auto name) { return AnyRule::named(name); });
  for (const AnyRule& defaults : rules) {
    const std::string_view name = defaults.name();
    SCOPED_TRACE(name);
    const bool sparse = name == "SparseAdam";
    std::vector<Tensor> tables;
    std::vector<Ref> refs;
    for (int i = 0; i < 4; ++i) {
      tables.push_back(leaf_like(at::randn({3, 5})));
      refs.push_back(job[0].remote<Tensor>(i % 3, "leaf", tables.back()));
    }
    const AnyRule rule = defaults.with({{"lr", 0.05}});
    Optimizer local(tables, rule);
    DistributedOptimizer distributed(refs, rule);
    for (int step = 0; step < 6; ++step) {
      const autograd::Context context(job[0]);
      Tensor ours = at::ones({});
      Tensor theirs = at::ones({});
      for (int i = 0; i < 4; ++i) {
        ours = ours.sin() * refs[i].rpc_sync<Tensor>("lookup", sparse);
        theirs = theirs.sin() * lookup(tables[i], sparse);
      }
      autograd::backward(job[0], context.id(), {ours.sum()});
      distributed.step(context.id());
      local.zero_grad();
      theirs.sum().backward();
      local.step();
      for (int i = 0; i < 4; ++i) {
        ASSERT_TRUE(refs[i].to_here().equal(tables[i])) << step;
      }
      if (step == 2) {  // The two can trade their state.
        const OptimizerState saved = distributed.state_dict();
        distributed = DistributedOptimizer(refs, rule.with({{"lr", 9.0}}));
        distributed.load_state_dict(local.state_dict());
        local.load_state_dict(saved);
      }
      distributed.set_lr(distributed.lr() * 0.9);
      local.set_lr(local.lr() * 0.9);
    }
  }
}

TEST(DistributedOptimizer, ClipsByTheNormOverAllOwners) {
  const Job job(3, ownership());
  const Ref a = job[0].remote<Tensor>(1, "leaf", at::zeros({9}));
  const Ref b = job[0].remote<Tensor>(2, "leaf", at::zeros({16}));
  DistributedOptimizer optimizer({{{a}, SGD{.lr = 1}, /*max_grad_norm=*/1}});
  optimizer.add_param_group({{b}, SGD{.lr = 2}, /*max_grad_norm=*/1});
  const autograd::Context context(job[0]);
  autograd::backward(job[0], context.id(),
                     {a.to_here().sum(), b.to_here().sum()});
  EXPECT_DOUBLE_EQ(*optimizer.step(context.id()).grad_norm, 5);
  EXPECT_NEAR(a.to_here()[0].item<float>(), -0.2, 1e-6);
  EXPECT_NEAR(b.to_here()[0].item<float>(), -0.4, 1e-6);
}

TEST(DistributedOptimizer, EightTrainersLoseNoUpdate) {
  constexpr int kSteps = 50;
  at::set_num_threads(1);  // ThreadSanitizer cannot see OpenMP's barriers.
  const Tensor shared = leaf_like(at::zeros({50'000}));
  Functions functions;
  functions.add("shared", [&](Agent& agent) { return Ref(agent, shared); });
  const Job job(3, functions);
  on_threads(8, [&](int trainer) {
    const Agent& agent = job[1 + trainer % 2];
    const auto weight = agent.rpc_sync<Ref>(0, "shared");
    const DistributedOptimizer optimizer({weight}, SGD{.lr = 1});
    for (int step = 0; step < kSteps; ++step) {
      step_down(agent, optimizer, weight);
      const Tensor seen = weight.to_here();
      ASSERT_TRUE(seen.min().equal(seen.max())) << "a torn read";
    }
  });
  EXPECT_TRUE(shared.eq(-8 * kSteps).all().item<bool>());
}

TEST(DistributedOptimizer, BackwardSeesTheWeightsThatItsForwardSaw) {
  const Job job(2, ownership());
  for (const char* how : {"linear", "matmul", "multiply", "layer_norm"}) {
    SCOPED_TRACE(how);
    const Tensor initial = at::randn({4, 4});
    const Ref weight = job[0].remote<Tensor>(1, "leaf", initial);
    const DistributedOptimizer other({weight}, SGD{.lr = 1});
    const Tensor x = leaf_like(at::randn({4, 4}));
    const Tensor scale = at::randn({4, 4});

    // Two forward passes in one context, each followed by another's step.
    const autograd::Context context(job[0]);
    std::vector<Tensor> losses;
    Tensor seen = initial;
    for (int pass = 0; pass < 2; ++pass) {
      losses.push_back((weight.rpc_sync<Tensor>("use", how, x) * scale).sum());
      step_down(job[0], other, weight);
      (use_weight(how, x, seen) * scale).sum().backward();
      seen = seen - 1;
    }
    autograd::backward(job[0], context.id(), losses);
    EXPECT_TRUE(autograd::get_gradients(job[0], context.id())[x].allclose(
        x.grad(), 1e-5, 1e-6));
    EXPECT_TRUE(weight.to_here().equal(seen));
  }
}

TEST(DistributedOptimizer, AStepWaitsForARunningForward) {
  Latch latch;
  Functions functions = ownership();
  functions.add("read_twice", [&](const Ref& weight) {
    const Tensor before = weight.local_value().clone();
    latch.pass();
    return before.equal(weight.local_value());
  });
  const Job job(2, functions, {.rpc_timeout = 2s});
  const Ref weight = job[0].remote<Tensor>(1, "leaf", at::zeros({2}));
  const DistributedOptimizer optimizer({weight}, SGD{.lr = 1});
  const autograd::Context context(job[0]);
  const auto forward = job[0].rpc_async<bool>({1, 0s}, "read_twice", weight);
  ASSERT_TRUE(eventually([&] { return latch.arrivals == 1; }));
  EXPECT_THAT([&] { step_down(job[0], optimizer, weight); },
              fails_with<std::runtime_error>("timed out"));
  latch.open();
  EXPECT_TRUE(forward.wait());
}

struct Scale {
  Tensor forward(const Tensor& x, double shift) const {
    return training ? x * weight + shift : x;
  }
  std::vector<Tensor> parameters(bool) const { return {weight}; }
  void train(bool on) { training = on; }

  Tensor weight;
  bool training = true;
};

TEST(RemoteModule, IsCalledTrainedAndPassedOn) {
  Functions functions;
  add_module<Tensor(const Tensor&, double)>(functions, "scale", [](int size) {
    return std::make_shared<Scale>(leaf_like(distinct({size})));
  });
  functions.add("call", [](const RemoteModule& module, const Tensor& x) {
    return module.forward(x, 1);
  });
  const Job job(3, functions);
  {
    const RemoteModule module(job[0], "worker1", "scale", 3);
    const DistributedOptimizer optimizer(module.remote_parameters(),
                                         SGD{.lr = 1});
    const Tensor x = at::ones({3});
    const autograd::Context context(job[0]);
    const auto y = job[0].rpc_sync<Tensor>(2, "call", module, x);
    autograd::backward(job[0], context.id(), {y.sum()});
    optimizer.step(context.id());
    EXPECT_TRUE(module.forward(x, 1).equal(distinct({3})));
    module.eval();
    EXPECT_TRUE(module.forward_async(x, 1).wait().equal(x));
    EXPECT_THAT([&] { RemoteModule(job[0], 1, "scale", "three"); },
                fails_with<RemoteError>("argument 1"));
  }
  EXPECT_TRUE(job.drains());
}

}  // namespace
}  // namespace costep::rpc::test
