#pragma once

#include "costep/comm/group.h"
#include "costep/optim/param_state.h"

namespace costep::detail {

/// Drops the tensors that all ranks hold bit for bit alike: to average them
/// would only round them, or overflow. All ranks must pass the same names.
void drop_constants(const Group& group, NamedTensors& tensors);

/// The least and the greatest value that the ranks have for each element of
/// some tensors. A mean lies between them, but rounding or an overflow can take
/// it outside, even where all ranks had the same value.
class ValueRanges {
 public:
  /// All ranks must pass like tensors, which are strided.
  ValueRanges(const Group& group, at::TensorList tensors);

  /// Brings each element of the tensors back within its bounds.
  void enforce() const;

 private:
  std::vector<at::Tensor> values_;
  // Of each: the greatest, and minus the least.
  std::vector<at::Tensor> bounds_;
};

}  // namespace costep::detail
