#pragma once

// Lets ATen's operations run over lists of tensors. The lists' elements are cut
// into *packs* of a bounded size, each of which is one vector. So the number of
// operations follows from the number of elements, and not from that of tensors.
//
// ATen's own _foreach operations cannot compare or select, which rules need,
// and would allocate a temporary for each tensor in each operation.

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <span>
#include <vector>

namespace costep::detail {

using TensorRow = std::vector<at::Tensor>;

/// Calls `work` with a pack of each column of `rows`, and copies back the packs
/// from column `first_written` on. The tensors of a row have no gaps, and lie
/// alike. Those of a column have one dtype and device.
void for_each_pack(std::span<const TensorRow> rows, std::size_t first_written,
                   c10::function_ref<void(const TensorRow&)> work);

}  // namespace costep::detail
