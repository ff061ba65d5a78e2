#pragma once

// Runs a GPU kernel on the host, block after block and thread after thread.

#include "costep/kernels/gpu/grid.h"
#include "costep/kernels/gpu/runtime.h"

namespace costep::kernels::gpu {

struct HostBlock {
  int number;
  double* numbers;
  std::uint32_t* integers;

  int index() const { return number; }
  double* shared() const { return numbers; }
  std::uint32_t* words() const { return integers; }

  /// Odd blocks run backwards, which exposes a thread that needs another's
  /// work.
  void threads(const auto& work) const {
    for (int thread = 0; thread < kThreads; ++thread) {
      work(number % 2 == 0 ? thread : kThreads - 1 - thread);
    }
  }
};

struct HostLaunch {
  static inline thread_local int count = 0;

  explicit HostLaunch(Queue /*queue*/ = {}) {}

  template <class Kernel>
  void operator()(const Kernel& kernel, int blocks) const {
    static_assert(std::is_trivially_copyable_v<Kernel> &&
                  sizeof(Kernel) <= 32764);
    ++count;
    std::array<double, kThreads> shared{};
    std::array<std::uint32_t, kWords> words{};
    for (int block = blocks - 1; block >= 0; --block) {
      shared.fill(std::numeric_limits<double>::quiet_NaN());
      words.fill(0x7f000000);
      kernel(HostBlock{block, shared.data(), words.data()});
    }
  }
};

}  // namespace costep::kernels::gpu
