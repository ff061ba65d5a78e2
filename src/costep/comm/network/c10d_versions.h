#pragma once

// Where c10d differs between the supported versions of PyTorch. Version 2.14
// renames several methods. A back end's new names forward to the old ones, so
// overriding the old serves every version; a caller needs the current name.

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/version.h>

#include <algorithm>
#include <mutex>

#define COSTEP_C10D_HAS_SINGLE \
  (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14)

namespace costep::detail {

#if COSTEP_C10D_HAS_SINGLE
inline constexpr auto kAllGatherSingle = &c10d::ProcessGroup::all_gather_single;
inline constexpr auto kAllToAllSingle = &c10d::ProcessGroup::all_to_all_single;
inline constexpr auto kReduceScatterSingle =
    &c10d::ProcessGroup::reduce_scatter_single;
#else
inline constexpr auto kAllGatherSingle = &c10d::ProcessGroup::_allgather_base;
inline constexpr auto kAllToAllSingle = &c10d::ProcessGroup::alltoall_base;
inline constexpr auto kReduceScatterSingle =
    &c10d::ProcessGroup::_reduce_scatter_base;
#endif

/// Hold this while launching a collective. Before 2.14, all Gloo groups of a
/// process note theirs in one table, which has no lock.
inline std::unique_lock<std::mutex> lock_to_launch(c10d::ProcessGroup& group) {
  static std::mutex mutex;
  const bool needs_lock =
      TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 14 &&
      std::ranges::count(group.getDeviceTypes(), c10::Device(at::kCPU)) > 0 &&
      group.getBackend(at::kCPU)->getBackendName() == "gloo";
  return needs_lock ? std::unique_lock(mutex) : std::unique_lock<std::mutex>();
}

}  // namespace costep::detail
