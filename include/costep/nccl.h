#pragma once

// Needs a CUDA build of LibTorch and the headers of CUDA and of the NCCL that
// it was built with. Nothing else in costep does, so nothing else includes
// this.

#ifndef USE_C10D_NCCL
#define USE_C10D_NCCL
#endif
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "costep/comm/options.h"

namespace costep {

/// NCCL, as a GroupOptions::gpu_backend. Each rank needs a GPU of its own.
///
///     Group world = Group::from_env({.gpu_backend = costep::nccl});
inline c10::intrusive_ptr<c10d::Backend> nccl(
    const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
    std::chrono::milliseconds timeout) {
  const auto options = c10d::ProcessGroupNCCL::Options::create();
  options->timeout = timeout;
  options->is_high_priority_stream = true;
  return c10::make_intrusive<c10d::ProcessGroupNCCL>(store, rank, size,
                                                     options);
}

}  // namespace costep
