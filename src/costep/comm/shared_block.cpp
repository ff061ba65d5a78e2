#include "costep/comm/shared_block.h"

#include <ATen/ops/from_blob.h>
#include <c10/util/strides.h>

#include "costep/base/torch_private.h"
#include "costep/error.h"

namespace costep {

at::Tensor SharedBlock::tensor(std::int64_t offset, at::IntArrayRef sizes,
                               at::IntArrayRef strides,
                               at::ScalarType dtype) const {
  const auto item = static_cast<std::int64_t>(c10::elementSize(dtype));
  const auto extent = static_cast<std::int64_t>(
      torch_private::computeStorageNbytes(sizes, strides, item));
  if (offset < 0 || offset % item != 0 || extent > bytes_ - offset) {
    detail::refuse("a ", dtype, " tensor of ", extent, " bytes at offset ",
                   offset, " is misaligned or outside its block of ", bytes_,
                   " bytes");
  }
  return at::from_blob(
      data() + offset, sizes, strides, [owner = data_](void*) {},
      at::TensorOptions(dtype));
}

at::Tensor SharedBlock::tensor(std::int64_t offset, at::IntArrayRef sizes,
                               at::ScalarType dtype) const {
  return tensor(offset, sizes, c10::contiguous_strides(sizes), dtype);
}

}  // namespace costep
