#pragma once

// kernels/coding for whole tensors, on any device.

#include "costep/kernels/coding/cpu.h"
#include "costep/optim/kernels.h"

namespace costep::detail {

/// How `group` stores a parameter of `dtype` and its state, unless a plain
/// conversion does all of that.
std::optional<kernels::Coding> coding_of(const ParamGroup& group,
                                         at::ScalarType dtype);

/// How the results of one update are stored.
struct Rounding {
  std::optional<kernels::Coding> coding;
  kernels::Dither dither;

  /// `values` has as many elements as `stored` stands for, or is that tensor.
  void store_param(const Kernels& kernels, const at::Tensor& stored,
                   const at::Tensor& values) const;
  void store_slot(const Kernels& kernels, int slot, const at::Tensor& stored,
                  const at::Tensor& values) const;
};

inline bool is_coded(const at::Tensor& stored, const Slot& slot) {
  return stored.scalar_type() == at::kChar && slot.moment != Moment::kNone;
}

/// `stored` itself, or if it is in 8 bits its float32 values, of shape `sizes`.
at::Tensor decoded(const Kernels& kernels, const at::Tensor& stored,
                   const Slot& slot, at::IntArrayRef sizes);

/// `values` in 8 bits, rounded to the nearest.
at::Tensor encoded(const Kernels& kernels, const at::Tensor& values,
                   const Slot& slot);

}  // namespace costep::detail
