// Stores whose holder has frozen, and stores that dead ranks have used.

#include "costep/comm/bootstrap/store.h"

#include <sys/file.h>

#include <filesystem>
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
  std::optional store = detail::Store::file(path, deadline);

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
                              .exchange("word", rank, 3, word, deadline));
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

}  // namespace
}  // namespace costep::testing
