// A container's quota of processor time, read from a made-up root.

#include "costep/base/cores.h"

#include <gtest/gtest.h>

#include <cmath>
#include <map>

namespace costep::testing {
namespace {

double quota_with(const std::string& groups,
                  const std::map<std::string, std::string>& files) {
  std::string pattern = ::testing::TempDir() + "root-XXXXXX";
  const std::filesystem::path root = mkdtemp(pattern.data());
  const auto write = [](const std::filesystem::path& path, const auto& text) {
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << text << '\n';
  };
  write(root / "proc/self/cgroup", groups);
  for (const auto& [name, text] : files) {
    write(root / "sys/fs/cgroup" / name, text);
  }
  const double cores = detail::read_cpu_quota(root);
  std::filesystem::remove_all(root);
  return cores;
}

TEST(CpuQuota, TheLeastOfAGroupAndItsAncestorsCounts) {
  EXPECT_EQ(quota_with("0::/", {{"cpu.max", "150000 100000"}}), 1.5);
  EXPECT_EQ(quota_with("0::/pods/a:b/job", {{"pods/cpu.max", "800000 100000"},
                                            {"pods/a:b/cpu.max", "20000 10000"},
                                            {"pods/a:b/job/cpu.max", "max 100"},
                                            {"other/cpu.max", "1 100"}}),
            2);
}

TEST(CpuQuota, AContainerOfVersionOneSeesItsGroupAtTheTop) {
  EXPECT_EQ(quota_with("5:cpuset:/docker/1\n4:cpu,cpuacct:/docker/1",
                       {{"cpu/cpu.cfs_quota_us", "50000"},
                        {"cpu/cpu.cfs_period_us", "100000"}}),
            0.5);
}

TEST(CpuQuota, ThereMayBeNone) {
  EXPECT_TRUE(std::isinf(quota_with("", {})));
  EXPECT_TRUE(std::isinf(quota_with("0::/", {{"cpu.max", "max 100000"}})));
  EXPECT_TRUE(
      std::isinf(quota_with("1:cpu:/", {{"cpu/cpu.cfs_quota_us", "-1"},
                                        {"cpu/cpu.cfs_period_us", "100000"}})));
}

}  // namespace
}  // namespace costep::testing
