#pragma once

#include <ATen/record_function.h>

#include "costep/comm/call.h"

namespace costep::detail {

/// Shows a call in PyTorch's profiler for as long as it lives.
class ProfilerRange {
 public:
  explicit ProfilerRange(Op op) {
    if (range_.isActive()) {
      range_.before(c10::str("costep::", name_of(op)));
    }
  }

 private:
  at::RecordFunction range_{at::RecordScope::FUNCTION};
};

}  // namespace costep::detail
