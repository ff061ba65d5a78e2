#pragma once

#include "costep/optim/operands.h"

namespace costep::detail {

/// One parameter of a rule that needs whole tensors.
struct WholeUpdate {
  UpdateOperands operands;  ///< of one dimension, where they are a shard's
  at::IntArrayRef sizes;
  Progress now;
  double scale;
};

/// Widens the tensors, gives them to their rules in batches, and stores them.
void update_whole(const Kernels& kernels, std::span<const WholeUpdate> updates);

}  // namespace costep::detail
