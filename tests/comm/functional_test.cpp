// Each differentiable collective against the same function of all ranks' inputs
// in one process: values, gradients, and gradients of gradients.

#include "costep/comm/functional.h"

#include <torch/csrc/autograd/autograd.h>

#include "tests/comm/fixture.h"

namespace costep::testing {
namespace {

namespace F = functional;

class Gradients : public EveryWorld {
 protected:
  using Distributed = std::function<at::Tensor(const at::Tensor&)>;
  /// Rank r's result, from the stacked inputs.
  using Whole = std::function<at::Tensor(const at::Tensor&, int)>;

  static at::Tensor loss_of(const at::Tensor& y, int rank) {
    return (y + sample(rank, y.numel(), at::kDouble).view(y.sizes()).cos())
        .pow(3)
        .sum();
  }

  static void check(const char* name, const Group& group,
                    const Distributed& distributed, const Whole& whole,
                    F::Loss loss = F::Loss::kPerRank) {
    SCOPED_TRACE(c10::str(name, " on rank ", group.rank()));
    const int n = group.size();
    const bool replicated = loss == F::Loss::kReplicated;
    const at::Tensor all = sample(1, n * n * 6, at::kDouble)
                               .sin()
                               .view({n, 2 * n, 3})
                               .requires_grad_();
    at::Tensor total = at::zeros({}, at::kDouble);
    for (int r = 0; r < (replicated ? 1 : n); ++r) {
      total = total + loss_of(whole(all, r), r);
    }
    const at::Tensor first =
        torch::autograd::grad({total}, {all}, {}, true, true)[0];
    const at::Tensor second =
        torch::autograd::grad({first.square().sum()}, {all})[0];

    const at::Tensor x = all[group.rank()].detach().requires_grad_();
    const at::Tensor y = distributed(x);
    const at::Tensor expected = whole(all, group.rank());
    ASSERT_EQ(y.sizes(), expected.sizes());
    EXPECT_TRUE(y.allclose(expected));
    const at::Tensor own = torch::autograd::grad(
        {loss_of(y, replicated ? 0 : group.rank())}, {x}, {}, true, true)[0];
    EXPECT_TRUE(own.allclose(first[group.rank()]));
    EXPECT_TRUE(torch::autograd::grad({own.square().sum()}, {x})[0].allclose(
        second[group.rank()]));
  }
};

TEST_P(Gradients, OfReductions) {
  on_ranks([](Group g) {
    const int root = g.size() - 1;
    const at::Tensor factors =
        at::arange(1, g.size() + 1, at::kDouble).view({-1, 1, 1});
    const std::vector<std::pair<ReduceOp, Distributed>> ops{
        {ReduceOp::kSum, [](const at::Tensor& all) { return all.sum(0); }},
        {ReduceOp::kAvg, [](const at::Tensor& all) { return all.mean(0); }},
        {ReduceOp::kMax, [](const at::Tensor& all) { return all.amax(0); }},
        {ReduceOp::kProduct, [](const at::Tensor& all) { return all.prod(0); }},
        {ReduceOp::premul_sum(g.rank() + 1),
         [&](const at::Tensor& all) { return (all * factors).sum(0); }}};
    for (const auto& entry : ops) {
      const ReduceOp op = entry.first;
      const Distributed& fold = entry.second;
      SCOPED_TRACE(detail::name_of(op.kind));
      for (const F::Loss loss : {F::Loss::kPerRank, F::Loss::kReplicated}) {
        check(
            "all_reduce", g,
            [&](const auto& x) { return F::all_reduce(x, op, g, loss); },
            [&](const auto& all, int) { return fold(all); }, loss);
      }
      check(
          "reduce", g, [&](const auto& x) { return F::reduce(x, root, op, g); },
          [&](const auto& all, int r) {
            return fold(all) * (r == root ? 1 : 0);
          });
      check(
          "reduce_scatter", g,
          [&](const auto& x) {
            return F::reduce_scatter(x.chunk(g.size()), op, g);
          },
          [&](const auto& all, int r) { return fold(all).chunk(g.size())[r]; });
      check(
          "reduce_scatter_single", g,
          [&](const auto& x) {
            return F::reduce_scatter_single(x.t(), op, -1, g);
          },
          [&](const auto& all, int r) {
            return fold(all).chunk(g.size())[r].t();
          });
    }
  });
}

TEST_P(Gradients, OfMoves) {
  on_ranks([](Group g) {
    const int n = g.size();
    const int root = n / 2;
    const auto uneven = [&](const at::Tensor& all) {
      return at::cat(
          each_rank(g, [&](int r) { return all[r].slice(0, 0, r); }));
    };
    check(
        "broadcast", g, [&](const auto& x) { return F::broadcast(x, root, g); },
        [&](const auto& all, int) { return all[root]; });
    check(
        "all_gather", g,
        [&](const auto& x) {
          return at::cat(F::all_gather(x.slice(0, 0, g.rank()), g));
        },
        [&](const auto& all, int) { return uneven(all); });
    check(
        "all_gather_single", g,
        [&](const auto& x) { return F::all_gather_single(x, 1, g); },
        [&](const auto& all, int) { return at::cat(all.unbind(), 1); });
    check(
        "gather", g,
        [&](const auto& x) { return at::stack(F::gather(x, root, g)); },
        [&](const auto& all, int r) { return all * (r == root ? 1 : 0); });
    check(
        "scatter", g,
        [&](const auto& x) { return F::scatter(x.chunk(n), root, g); },
        [&](const auto& all, int r) { return all[root].chunk(n)[r]; });
    check(
        "all_to_all", g,
        [&](const auto& x) { return at::stack(F::all_to_all(x.chunk(n), g)); },
        [&](const auto& all, int r) { return all.chunk(n, 1)[r]; });

    // The last rank gets its rows and rank 0's, which gets none.
    std::vector<std::int64_t> splits(n, 2);
    splits[n - 1] += std::exchange(splits[0], 0);
    check(
        "all_to_all_single", g,
        [&](const auto& x) { return F::all_to_all_single(x, {}, splits, g); },
        [&](const auto& all, int r) {
          return all.split_with_sizes(splits, 1)[r].flatten(0, 1);
        });
  });
}

TEST_P(Gradients, ReachASubgroupsSourceThoughOnlyItNeedsThem) {
  on_ranks([](Group world) {
    const Group reversed = world.split(0, -world.rank());
    const at::Tensor x = at::ones({3}).requires_grad_(reversed.rank() == 0);
    (F::broadcast(x, 0, reversed) * (world.rank() + 1)).sum().backward();
    if (reversed.rank() == 0) {
      EXPECT_TRUE(same(x.grad(),
                       at::full({3}, world.size() * (world.size() + 1) / 2.0)));
    }
  });
}

INSTANTIATE_TEST_SUITE_P(, Gradients, every_world({1, 2, 3, 4}), world_name);

TEST(GradientFaults, ShapesMustAgreeAndNotOnlySizes) {
  spawn(2, [](Group group) {
    const at::Tensor x = at::ones({2 + group.rank(), 3 - group.rank()});
    EXPECT_THAT([&] { F::all_gather_single(x, 0, group); },
                throws<CommError>("rank 0 and rank 1", "shape"));
  });
}

TEST(GradientFaults, WrongOutputSplitsFailEveryRank) {
  spawn(2, [](Group group) {
    EXPECT_THAT(
        [&] {
          F::all_to_all_single(at::ones({4, 2}), {2, 2 + group.rank()}, {2, 2},
                               group);
        },
        throws<CommError>("sends [2, 2] to rank 1, which expects [3, 2]"));
  });
}

}  // namespace
}  // namespace costep::testing
