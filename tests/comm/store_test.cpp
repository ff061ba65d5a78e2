// Stores whose holder has frozen, that dead ranks have used, or that many
// share.

#include "costep/comm/bootstrap/store.h"

#include <sys/file.h>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include <filesystem>
#include <fstream>
#include <thread>

#include "costep/base/descriptor.h"
#include "costep/comm/bootstrap/meeting.h"
#include "tests/comm/fixture.h"

namespace costep::testing {
namespace {

TEST(Store, ALockedFileEndsTheWaitAtItsDeadline) {
  std::string path = ::testing::TempDir() + "store-XXXXXX";
  const detail::Descriptor file(mkstemp(path.data()));
  const Interrupt none;
  detail::Deadline deadline(std::chrono::milliseconds(100), none);
  std::optional store =
      detail::Store(c10::make_intrusive<c10d::FileStore>(path, -1));

  ASSERT_EQ(flock(file.get(), LOCK_EX), 0);
  EXPECT_THAT([&] { store->set("key", "value", deadline); },
              ::testing::ThrowsMessage<CommError>(
                  ::testing::HasSubstr("may be frozen")));
  ASSERT_EQ(flock(file.get(), LOCK_UN), 0);

  // The call that was left behind still owns its arguments.
  detail::Deadline later(std::chrono::seconds(60), none);
  EXPECT_EQ(store->get("key", later), "value");
  store.reset();
  std::filesystem::remove(path);
}

TEST(Store, ALogGivesAllWritersOneOrderAndSurvivesATornRecord) {
  const std::string path = detail::Store::new_file();
  const Interrupt none;
  detail::Deadline deadline(std::chrono::seconds(60), none);
  std::ofstream(path, std::ios::app) << "\ns 1-2 x6b x7";
  std::vector<std::string> winners(4);
  std::vector<std::jthread> writers;
  writers.reserve(winners.size());
  for (std::string& winner : winners) {
    writers.emplace_back([&] {
      const detail::Store store = detail::Store::file(path);
      detail::Deadline own = deadline;
      winner =
          store.claim("k", c10::str(&winner, std::string("\n \0", 3)), own);
      for (int i = 0; i < 200; ++i) {
        store.unwrap()->add("count", 2);
      }
    });
  }
  writers.clear();
  const detail::Store store = detail::Store::file(path);
  EXPECT_THAT(winners, ::testing::Each(store.peek("k", deadline).value()));
  EXPECT_EQ(store.unwrap()->add("count", 0), 1600);
}

/// Lets the `present` of three ranks meet, and returns what each then hears
/// from all, or its error.
std::vector<std::string> attempt(const detail::Store& store,
                                 const std::vector<int>& present,
                                 const std::string& word) {
  std::vector<std::string> heard(3);
  std::vector<std::jthread> ranks;
  ranks.reserve(present.size());
  for (const int rank : present) {
    ranks.emplace_back([&, rank] {
      const Interrupt none;
      detail::Deadline deadline(present.size() == 3 ? 60s : 100ms, none);
      try {
        heard[rank] =
            c10::Join("", detail::meet(store, rank, 3, deadline)
                              .store.exchange("word", rank, 3, word, deadline));
      } catch (const CommError& error) {
        heard[rank] = error.what();
      }
    });
  }
  ranks.clear();
  return heard;
}

TEST(Store, RanksMeetWhateverEarlierAttemptsHaveLeft) {
  const auto store = detail::Store::in_memory();
  std::string word = "a";
  for (const std::vector<int>& present :
       std::vector<std::vector<int>>{{1}, {0}, {0, 2}, {1, 2}}) {
    EXPECT_THAT(attempt(store, present, "x")[present[0]], HasSubstr("to join"));
    ++word[0];
    EXPECT_THAT(attempt(store, {2, 1, 0}, word),
                ::testing::Each(std::string(3, word[0])));
  }
}

TEST(Store, AnExchangeCarriesValuesOfAnyLength) {
  const auto store = detail::Store::in_memory();
  const std::vector<std::string> values{"", "3:ab", std::string(3 << 20, ':'),
                                        std::string(1, '\0'), "last"};
  std::vector<std::jthread> ranks;
  ranks.reserve(values.size());
  for (int rank = 0; rank < 5; ++rank) {
    ranks.emplace_back([&, rank] {
      const Interrupt none;
      detail::Deadline deadline(60s, none);
      EXPECT_TRUE(store.exchange("t", rank, 5, values[rank], deadline) ==
                  values);
    });
  }
}

/// Counts apart the looks of a rank that waits, whose number depends on time.
struct CountingStore final : c10d::HashStore {
  using Bytes = std::vector<std::uint8_t>;
  using Keys = std::vector<std::string>;

  void set(const std::string& key, const Bytes& value) override {
    ++requests;
    HashStore::set(key, value);
  }
  Bytes get(const std::string& key) override {
    ++(key.ends_with("invitation") ? looks : requests);
    return HashStore::get(key);
  }
  void multiSet(const Keys& keys, const std::vector<Bytes>& values) override {
    ++requests;
    HashStore::multiSet(keys, values);
  }
  std::vector<Bytes> multiGet(const Keys& keys) override {
    ++requests;
    return HashStore::multiGet(keys);
  }
  bool check(const Keys& keys) override {
    ++looks;
    return HashStore::check(keys);
  }

  std::atomic<int> requests = 0;
  std::atomic<int> looks = 0;
};

int requests_a_rank(int size, const GroupOptions& options) {
  const auto store = c10::make_intrusive<CountingStore>();
  std::vector<std::jthread> ranks;
  ranks.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    ranks.emplace_back(
        [&, rank] { Group::connect(store, rank, size, options).barrier(); });
  }
  ranks.clear();
  ::testing::Test::RecordProperty(
      c10::str("ranks_", size), c10::str(store->requests.load(), " requests, ",
                                         store->looks.load(), " looks"));
  return store->requests / size;
}

TEST(Store, TheRequestsOfARankDoNotGrowWithTheirNumber) {
  EXPECT_EQ(requests_a_rank(64, {}), 13);
  EXPECT_EQ(requests_a_rank(256, {}), 13);
#ifndef __SANITIZE_THREAD__
  EXPECT_LE(requests_a_rank(20, {.gloo_only = true}), 13);
#endif
}

}  // namespace
}  // namespace costep::testing
