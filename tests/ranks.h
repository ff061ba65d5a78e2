#pragma once

// Runs a test body as the ranks of a group, on any back end.

#include <ATen/Parallel.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <vector>

#include "costep/comm/group_state.h"
#include "costep/comm/spawn.h"

namespace costep::testing {

/// Gloo and tiered ranks are processes. Tiered ones alternate between two
/// hosts.
enum class Ranks : std::uint8_t { kThreads, kProcesses, kGloo, kTiered };

inline std::string name_of(Ranks kind) {
  return std::array{"Threads", "Processes", "Gloo", "Tiered"}.at(
      static_cast<int>(kind));
}

/// ThreadSanitizer can follow neither other processes nor Gloo.
inline std::vector<Ranks> all_kinds() {
#ifdef __SANITIZE_THREAD__
  return {Ranks::kThreads};
#else
  return {Ranks::kThreads, Ranks::kProcesses, Ranks::kGloo, Ranks::kTiered};
#endif
}

/// Runs `body(store, rank)` in forked processes. One that a test ends with
/// SIGKILL does not count as a failure.
inline void fork_ranks(
    int size, const std::function<void(const detail::Store&, int)>& body) {
  const int file = memfd_create("store", 0);
  const std::string path = "/proc/self/fd/" + std::to_string(file);
  std::fflush(nullptr);
  std::vector<pid_t> children;
  for (int rank = 0; rank < size; ++rank) {
    children.push_back(fork());
    if (children.back() == 0) {
      at::set_num_threads(1);  // OpenMP's threads do not survive a fork
      alarm(120);
      try {
        body(detail::Store::file(path), rank);
      } catch (const std::exception& error) {
        ADD_FAILURE() << "rank " << rank << " threw: " << error.what();
      }
      std::fflush(nullptr);
      _exit(::testing::Test::HasFailure() ? 1 : 0);
    }
  }
  for (const pid_t child : children) {
    int status = 0;
    waitpid(child, &status, 0);
    EXPECT_TRUE(status == 0 || status == SIGKILL) << "wait status " << status;
  }
  close(file);
}

inline void run_ranks(Ranks kind, int size,
                      const std::function<void(Group)>& body,
                      GroupOptions options = {
                          .timeout = std::chrono::minutes(1)}) {
  if (kind == Ranks::kThreads) {
    spawn(size, body, options);
    return;
  }
  options.gloo_only = kind == Ranks::kGloo;
  fork_ranks(size, [&](const detail::Store& store, int rank) {
    options.host = kind == Ranks::kTiered ? std::to_string(rank % 2) : "";
    body(Group(detail::GroupState::connect(store, rank, size, options, {})));
  });
}

}  // namespace costep::testing
