#pragma once

#include "costep/comm/group.h"

namespace costep::detail {

/// Averages tensors that become ready one after another, in a single call on
/// the group's thread. The ranks compare that call once, and no tensor waits
/// for the result of an earlier one, so the link has work whenever one is
/// ready.
class AverageStream {
 public:
  /// The tensors are contiguous and on the CPU. The group must be one of our
  /// own between hosts, and can make no other call until all are released.
  AverageStream(const Group& group, std::vector<at::Tensor> tensors);

  /// The next tensor is ready. Leave it alone until it has arrived.
  void release();

  /// Waits until tensor `index` holds its average. Release all of them first.
  void await(std::size_t index) const;

 private:
  struct State;

  std::shared_ptr<State> state_;
  Work work_;
};

}  // namespace costep::detail
