#pragma once

#include <c10/util/intrusive_ptr.h>

#include <chrono>
#include <cstdint>
#include <string>

#include "costep/error.h"

namespace c10d {
class Backend;
class Store;
}  // namespace c10d

namespace costep {

/// Makes the c10d back end of one rank, from a store, the rank, the size and a
/// timeout. costep/nccl.h has NCCL's.
using GpuBackend = std::function<c10::intrusive_ptr<c10d::Backend>(
    const c10::intrusive_ptr<c10d::Store>&, int, int,
    std::chrono::milliseconds)>;

/// Settings of a group, which its subgroups inherit.
struct GroupOptions {
  /// The longest wait for a peer, after which the group fails. With zero, a
  /// wait ends only when a peer dies.
  std::chrono::milliseconds timeout = std::chrono::minutes(10);

  /// Uses Gloo even within a host. COSTEP_BACKEND=gloo sets this too.
  bool gloo_only = false;

  /// Compares the calls that go to the GPU back end, as all others always are.
  /// The hosts then wait for each other. COSTEP_DEBUG=1 sets this too.
  bool check_calls = false;

  /// How much of a tensor passes through shared memory at a time.
  std::int64_t chunk_bytes = 256 << 10;

  /// Ranks with different labels act as if on different hosts. COSTEP_HOST is
  /// the default.
  std::string host;

  Interrupt interrupt;

  /// Carries the collectives on GPU tensors. Without it they pass through
  /// pinned memory, and ranks can share a GPU.
  GpuBackend gpu_backend;
};

}  // namespace costep
