#include "tests/rpc/unruly_network.h"

namespace costep::rpc::test {
namespace {

/// A value that counts its instances, and cannot travel.
struct Token {
  Token(int number, std::atomic<int>& alive) : number(number), alive(alive) {
    ++alive;
  }
  ~Token() { --alive; }

  int number;
  std::atomic<int>& alive;
};
using TokenRef = RRef<std::unique_ptr<Token>>;

/// Workers that make tokens, and keep, pass on and drop references to them.
class Holders {
 public:
  using Held = std::pair<int, TokenRef>;

  explicit Holders(int size) : shelves_(size) {
    functions.add("make", [this](int number) { return make(number); });
    functions.add("make_here", [this](Agent& agent, int number) {
      return Held(number, TokenRef(agent, make(number)));
    });
    functions.add(
        "read", [](const TokenRef& ref) { return ref.local_value()->number; });
    functions.add(
        "pass", [this](Agent& agent, const Held& held, std::vector<int> route) {
          if (route.empty()) {
            keep(agent.worker_info().id, held);
            return;
          }
          const int next = route.back();
          route.pop_back();
          agent.rpc_async(next, "pass", held, route);
        });
    functions.add("give", [this](Agent& agent, int choice) {
      return take(agent.worker_info().id, choice);
    });
  }

  std::unique_ptr<Token> make(int number) {
    return std::make_unique<Token>(number, alive);
  }

  void keep(int rank, Held held) {
    const std::lock_guard lock(mutex_);
    shelves_[rank].push_back(std::move(held));
  }

  std::optional<Held> take(int rank, size_t choice) {
    const std::lock_guard lock(mutex_);
    std::vector<Held>& shelf = shelves_[rank];
    if (shelf.empty()) {
      return std::nullopt;
    }
    std::swap(shelf[choice % shelf.size()], shelf.back());
    Held held = std::move(shelf.back());
    shelf.pop_back();
    return held;
  }

  Functions functions;
  std::atomic<int> alive = 0;

 private:
  std::mutex mutex_;
  std::vector<std::vector<Held>> shelves_;
};

TEST(References, AValueLivesUntilItsLastHolderLetsGo) {
  Holders holders(3);
  const Job job(3, holders.functions);
  {
    const TokenRef ref = job[0].remote<std::unique_ptr<Token>>(1, "make", 7);
    EXPECT_EQ(ref.owner(), (WorkerInfo{"worker1", 1}));
    EXPECT_FALSE(ref.is_owner());
    EXPECT_EQ(ref.rpc_sync<int>("read"), 7);
    EXPECT_EQ(ref.remote<int>("read").to_here(), 7);
    EXPECT_TRUE(eventually([&] { return ref.confirmed_by_owner(); }));
    EXPECT_THAT([&] { ref.local_value(); }, fails_with<UsageError>("to_here"));
    job[0].rpc_sync(2, "pass", std::pair(7, ref), std::vector<int>());
  }
  ASSERT_TRUE(eventually([&] { return job[0].statistics() == Statistics{}; }));
  EXPECT_EQ(holders.alive, 1);
  EXPECT_EQ(job[2].statistics().borrowed_references, 1);
  EXPECT_EQ(holders.take(2, 0)->second.rpc_sync<int>("read"), 7);
  EXPECT_TRUE(job.drains());
  EXPECT_TRUE(eventually([&] { return holders.alive == 0; }));
}

TEST(References, MisuseIsNamed) {
  Holders holders(2);
  holders.functions.add("fail", []() -> int { throw std::logic_error("bad"); });
  const Job job(2, holders.functions);
  for (const int owner : {0, 1}) {
    EXPECT_THAT([&] { job[0].remote<int>(owner, "fail").to_here(); },
                fails_with<RemoteError>("bad"));
  }
  EXPECT_THAT([&] { job[0].remote<int>(1, "make", 1).to_here(); },
              fails_with<RemoteError>("Token", "cannot travel"));
  EXPECT_THAT([&] { job[0].remote<int>(0, "make", 1).local_value(); },
              fails_with<UsageError>("Token", "not a int"));
  EXPECT_THAT([&] { job[1].rpc_sync(0, "read", RRef<int>(job[0], 1)); },
              fails_with<UsageError>("another agent"));
  // A call that cannot be sent leaves no claim behind.
  EXPECT_THROW(job[0].rpc_sync(1, "read", RRef<int>(job[0], 1),
                               distinct({1}).to(at::kMeta)),
               UsageError);
  EXPECT_TRUE(job.drains());
}

TEST(References, ATimeoutWhileTheValueIsMadeAllowsACleanShutdown) {
  Latch latch;
  Functions functions;
  functions.add("slow", [&] { return latch.pass(), 1; });
  const Job job(2, functions);
  for (const int owner : {0, 1}) {
    EXPECT_THROW(job[0].remote<int>(owner, "slow").to_here(0.1s), TimeoutError);
    EXPECT_THAT([&] { job[0].remote<int>({owner, 0.1s}, "slow").to_here(0s); },
                fails_with<TimeoutError>("remote()"));
  }
  latch.open();
  EXPECT_TRUE(job.drains());
  job.shutdown();
}

/// Random traffic in references, with some workers dying in the midst of it.
class Shuffle {
 public:
  static constexpr int kSize = 5;

  Shuffle(unsigned seed, int deaths) : random_(seed), network_(kSize, seed) {
    constexpr int kSteps = 150;
    for (int step = 0; step < kSteps; ++step) {
      // Deaths come close together, so that their protocols overlap.
      if (step >= kSteps / 2 && kSize - std::ssize(living_) < deaths) {
        const int victim = someone();
        job_[victim].shutdown(/*graceful=*/false);
        std::erase(living_, victim);
      }
      act(step);
      if (random_() % 4 == 0) {
        std::this_thread::sleep_for(200us);
      }
    }
  }

  /// Reads through every reference and drops it, until none is left.
  bool read_and_drain() {
    return eventually([&] {
      bool drained = true;
      for (const int rank : living_) {
        while (const auto held = holders_.take(rank, 0)) {
          check(*held);
        }
        drained &= job_[rank].statistics() == Statistics{};
      }
      return drained && deaths_explain_tokens();
    });
  }

  int reads = 0;

 private:
  int someone() { return living_[random_() % living_.size()]; }
  bool lives(int rank) const { return std::ranges::count(living_, rank) > 0; }

  bool deaths_explain_tokens() {
    for (int rank = 0; rank < kSize; ++rank) {
      while (!lives(rank) && holders_.take(rank, 0)) {
      }
    }
    return holders_.alive == 0;
  }

  void act(int step) {
    const int rank = someone();
    Agent& agent = job_[rank];
    const auto keep_result = [this, rank](const auto& future) {
      if (const std::optional<Holders::Held> held = future.wait()) {
        holders_.keep(rank, *held);
      }
    };
    const auto pass_on = [&](const Holders::Held& held) {
      std::vector<int> route(random_() % 4);
      std::ranges::generate(route, [&] { return someone(); });
      agent.rpc_async(someone(), "pass", held, route);
    };
    const unsigned action = random_() % 6;
    if (action == 0) {
      creators_[step] = rank;
      pass_on({step,
               agent.remote<std::unique_ptr<Token>>(someone(), "make", step)});
    } else if (action == 1) {
      agent.rpc_async<Holders::Held>(someone(), "make_here", step)
          .then(keep_result);
    } else if (action == 2) {
      agent.rpc_async<std::optional<Holders::Held>>(someone(), "give", step)
          .then(keep_result);
    } else if (const auto held = holders_.take(rank, random_())) {
      for (unsigned copies = random_() % 3; copies > 0; --copies) {
        pass_on(*held);
      }
    }
  }

  // A value that was freed too soon would never be made again: a timeout.
  void check(const Holders::Held& held) {
    const auto& [number, ref] = held;
    if (!lives(ref.owner().id)) {
      return;
    }
    try {
      EXPECT_EQ(ref.rpc_sync<int>("read"), number);
      ++reads;
    } catch (const RemoteError& error) {
      // Only a request that died with its creator excuses a missing value.
      const bool lost = creators_.contains(number) && !lives(creators_[number]);
      EXPECT_TRUE(lost) << error.what();
    }
  }

  std::mt19937 random_;
  std::vector<int> living_{0, 1, 2, 3, 4};
  std::map<int, int> creators_;
  Holders holders_{kSize};
  UnrulyNetwork network_;
  Job job_ = network_.start(holders_.functions, {.rpc_timeout = 20s});
};

class ShuffledReferences : public testing::TestWithParam<int> {};

TEST_P(ShuffledReferences, AreNeitherFreedTooSoonNorLeaked) {
  int reads = 0;
  for (unsigned seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    Shuffle shuffle(seed, /*deaths=*/GetParam());
    ASSERT_TRUE(shuffle.read_and_drain());
    reads += shuffle.reads;
  }
  EXPECT_GT(reads, 200);
}

INSTANTIATE_TEST_SUITE_P(Deaths, ShuffledReferences, testing::Values(0, 1, 2));

}  // namespace
}  // namespace costep::rpc::test
