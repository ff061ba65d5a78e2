// Stores whose holder has frozen.

#include "costep/comm/bootstrap/store.h"

#include <sys/file.h>

#include <filesystem>

#include "costep/base/descriptor.h"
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

}  // namespace
}  // namespace costep::testing
