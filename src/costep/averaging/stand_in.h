#pragma once

#include <ATen/core/Tensor.h>

namespace costep::detail {

/// What an averager gets in place of a parameter whose optimizer keeps master
/// weights. The rounded parameter lacks the progress of small steps.
class StandIn {
 public:
  /// `master` is undefined if this rank has not updated `param` yet. Other
  /// ranks may have, so the stand-in is as wide as a master even then.
  StandIn(at::Tensor param, const at::Tensor& master);

  /// The exact weights: the master's memory, or `param` if it needs no master.
  const at::Tensor& tensor() const { return tensor_; }

  /// Gives the parameter and its master what the averager left in tensor().
  void write_back() const;

 private:
  at::Tensor param_;
  at::Tensor master_;
  at::Tensor tensor_;
};

}  // namespace costep::detail
