// Reductions between hosts that take many chunks, or come in parts.

#include "costep/comm/stream.h"
#include "tests/comm/fixture.h"

namespace costep::testing {
namespace {

#ifndef __SANITIZE_THREAD__

class Pipeline : public EveryWorld {};

/// Numbers whose sum depends on its order.
at::Tensor uneven(int rank, std::int64_t count) {
  return at::arange(count, at::kFloat).add(rank * 0.37).sin().mul(rank + 0.1);
}

TEST_P(Pipeline, MoreThanAWindowIsReduced) {
  run_ranks(
      std::get<0>(GetParam()), std::get<1>(GetParam()), [](const Group& group) {
        for (const std::int64_t count : {131073, 7'000'001, 9000}) {
          const at::Tensor sum = sample(group.rank(), count);
          group.all_reduce(sum);
          const Tensors terms =
              each_rank(group, [&](int rank) { return sample(rank, count); });
          EXPECT_TRUE(same(sum, at::stack(terms).sum(0)));
        }
      });
}

TEST_P(Pipeline, AnAverageHasTheSameBitsHoweverItIsCut) {
  constexpr std::int64_t kCount = 400'003;
  on_ranks([](const Group& group) {
    const at::Tensor whole = uneven(group.rank(), kCount);
    group.all_reduce(whole, ReduceOp::kAvg);
    const Tensors terms = each_rank(
        group, [](int rank) { return uneven(rank, kCount).to(at::kDouble); });
    EXPECT_TRUE(
        whole.allclose(at::stack(terms).mean(0).to(at::kFloat), 0, 1e-6));

    for (const Tensors& parts :
         {uneven(group.rank(), kCount).split(9001),
          uneven(group.rank(), kCount).tensor_split({1, 1, 20, 300'000})}) {
      detail::AverageStream stream(group, parts);
      std::ranges::for_each(parts, [&](const auto&) { stream.release(); });
      stream.await(parts.size() - 1);
      EXPECT_TRUE(same(at::cat(parts), whole));
    }
  });
}

TEST_P(Pipeline, ATensorIsLeftAloneUntilItIsReleased) {
  on_ranks([](const Group& group) {
    const Tensors parts{at::zeros({70000}), at::zeros({5}, at::kBFloat16),
                        at::zeros({70000}, at::kDouble)};
    detail::AverageStream stream(group, parts);
    for (const at::Tensor& part : parts) {
      std::this_thread::sleep_for(group.rank() * 5ms);
      part.fill_(group.rank() * group.size() * 2);
      stream.release();
    }
    for (std::size_t i = 0; i < parts.size(); ++i) {
      stream.await(i);
      EXPECT_TRUE(
          same(parts[i],
               at::full_like(parts[i], group.size() * (group.size() - 1))));
    }
  });
}

TEST_P(Pipeline, RanksWhoseStreamsDifferAllFail) {
  on_ranks([](const Group& group) {
    detail::AverageStream stream(
        group, at::ones({90000}).tensor_split({group.rank() == 1 ? 7 : 8, 99}));
    for (int i = 0; i < 3; ++i) {
      stream.release();
    }
    EXPECT_THROW(stream.await(0), CommError);
  });
}

TEST_P(Pipeline, ARankThatDiesInTheMiddleFailsTheOthers) {
  on_ranks([](const Group& group) {
    detail::AverageStream stream(group, at::ones({900000}).chunk(2));
    stream.release();
    if (group.rank() == 1) {
      std::this_thread::sleep_for(200ms);
      kill(getpid(), SIGKILL);
    }
    stream.release();
    EXPECT_THROW(stream.await(1), CommError);
  });
}

INSTANTIATE_TEST_SUITE_P(, Pipeline,
                         ::testing::Values(std::tuple(Ranks::kGloo, 2),
                                           std::tuple(Ranks::kGloo, 3),
                                           std::tuple(Ranks::kTiered, 3),
                                           std::tuple(Ranks::kTiered, 4)),
                         world_name);

#endif

}  // namespace
}  // namespace costep::testing
