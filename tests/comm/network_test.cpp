// Calls and messages whose data travels apart from their description.

#include <thread>

#include "costep/comm/network/forecast.h"
#include "tests/comm/fixture.h"

namespace costep::testing {
namespace {

/// The letters of `calls`, with a dot for each that was foreseen.
std::string surprises(std::string calls) {
  detail::Forecast forecast;
  for (char& call : calls) {
    const detail::Sizes sizes{call};
    const bool foreseen = forecast.expects({}, sizes);
    forecast.record(call, {}, sizes);
    call = foreseen ? '.' : call;
  }
  return calls;
}

TEST(Forecast, TheThirdStepAndAllLaterAreForeseen) {
  for (const std::string step : {"a", "abc", "aaaab", "aabaabaac", "abacaba"}) {
    std::string calls = "xy";
    while (calls.size() < 10000) {
      calls += step;
    }
    EXPECT_EQ(surprises(calls).find_first_not_of('.', 2 + 2 * step.size()),
              std::string::npos)
        << step;
  }
}

TEST(Forecast, ItRecoversFromAnInterruption) {
  std::string steps;
  while (steps.size() < 300) {
    steps += "aab";
  }
  const std::string after = surprises(steps + "x" + steps).substr(300);
  EXPECT_GE(std::ranges::count(after, '.'), 298) << after;
}

#ifndef __SANITIZE_THREAD__

// Rank 2 makes its last call only once rank 1 has the data of rank 0.
TEST(Forecast, DataMovesBeforeEveryRankHasSpoken) {
  auto* arrived = static_cast<std::atomic<bool>*>(mmap(
      nullptr, 64, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  run_ranks(Ranks::kGloo, 3, [&](const Group& group) {
    const at::Tensor all = at::zeros({3, 1000});
    const auto gather = [&](int step) {
      return group.async([=](const Group& g) {
        g.all_gather_single(all, sample(3 * step + g.rank(), 1000));
      });
    };
    gather(0).wait();
    gather(1).wait();
    const Work work = group.rank() < 2 ? gather(2) : Work();
    for (int i = 0; i < 30000 && !*arrived; ++i) {
      std::this_thread::sleep_for(1ms);
      if (group.rank() == 1 && all[0].equal(sample(6, 1000))) {
        *arrived = true;
      }
    }
    EXPECT_TRUE(*arrived);
    (group.rank() < 2 ? work : gather(2)).wait();
    EXPECT_TRUE(same(all[2], sample(8, 1000)));
  });
  munmap(arrived, 64);
}

#endif

class Network : public EveryWorld {};

// Ranks 0 and 1 change what they trade, while the others repeat themselves.
TEST_P(Network, SomeRanksLeaveASequenceInAgreement) {
  on_ranks([](const Group& group) {
    const int rank = group.rank();
    for (const std::int64_t length :
         {900, 900, 900, 3, 3, 900, 800, 800, 800}) {
      const auto part = [&](int from, int to) {
        return sample(length + 9 * from + to, from + to == 1 ? length : 2);
      };
      const Tensors outputs = each_rank(
          group, [&](int from) { return at::zeros_like(part(from, rank)); });
      group.all_to_all(
          outputs, each_rank(group, [&](int to) { return part(rank, to); }));
      EXPECT_TRUE(
          same(at::cat(outputs), at::cat(each_rank(group, [&](int from) {
                 return part(from, rank);
               }))));
    }
  });
}

TEST_P(Network, LongMessagesAreReceivedInAnyOrderOfTags) {
  on_ranks([](const Group& group) {
    const auto message = [](int i) { return sample(i, 70000 + i); };
    std::vector<Work> sends;
    for (int i = 0; i < 4 && group.rank() == 0; ++i) {
      sends.push_back(group.isend(message(i), 1, i % 2));
    }
    for (const int i : {1, 0, 3, 2}) {
      if (group.rank() == 1) {
        const at::Tensor received = at::zeros_like(message(i));
        group.recv(received, 0, i % 2);
        EXPECT_TRUE(same(received, message(i)));
      }
    }
    std::ranges::for_each(sends, &Work::wait);
    group.barrier();
  });
}

INSTANTIATE_TEST_SUITE_P(, Network, every_world({3, 4}), world_name);

}  // namespace
}  // namespace costep::testing
