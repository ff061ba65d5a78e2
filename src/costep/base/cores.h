#pragma once

// How much processor time this process may use. A container's quota leaves all
// of the machine's cores visible, but stops every thread once it is spent. The
// launcher includes this file too, so it needs no library.

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <limits>
#include <string>

namespace costep::detail {

/// The least quota, in cores, of this process's control group and those above
/// it, in version 1 or 2. Infinite if there is none. `root` stands for "/".
inline double read_cpu_quota(const std::filesystem::path& root) {
  double cores = std::numeric_limits<double>::infinity();
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, controllers, path;
       std::getline(groups, id, ':') &&
       std::getline(groups, controllers, ':') && std::getline(groups, path);) {
    const bool unified = controllers.empty();
    if (!unified &&
        ("," + controllers + ",").find(",cpu,") == std::string::npos) {
      continue;
    }
    // A container may see its own group at the top, whatever the path says.
    std::filesystem::path group =
        root / "sys/fs/cgroup" / (unified ? "" : "cpu");
    for (const auto& name : std::filesystem::path(path)) {
      group /= name.relative_path();
      double quota = 0;  // "max" and -1 mean none
      double period = 0;
      if (unified) {
        std::ifstream(group / "cpu.max") >> quota >> period;
      } else {
        std::ifstream(group / "cpu.cfs_quota_us") >> quota;
        std::ifstream(group / "cpu.cfs_period_us") >> period;
      }
      cores = quota > 0 && period > 0 ? std::min(cores, quota / period) : cores;
    }
  }
  return cores;
}

inline double cpu_quota() {
  static const double cores = read_cpu_quota("/");
  return cores;
}

/// The threads for each of `ranks` that share `cores`, within the quota.
inline int threads_for_each(int ranks, int cores) {
  return std::max(
      1, static_cast<int>(std::min<double>(cores, cpu_quota()) / ranks));
}

}  // namespace costep::detail
