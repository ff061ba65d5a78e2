#include "costep/optim/overlap.h"

#include <algorithm>

#include "costep/base/torch_private.h"
#include "costep/error.h"

namespace costep::detail {

std::optional<std::pair<std::size_t, std::size_t>> find_overlap(
    at::TensorList tensors) {
  std::vector<std::pair<std::uintptr_t, std::size_t>> starts;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].numel() > 0 && tensors[i].has_storage()) {
      starts.emplace_back(
          reinterpret_cast<std::uintptr_t>(tensors[i].const_data_ptr()), i);
    }
  }
  std::ranges::sort(starts);
  for (std::size_t i = 1; i < starts.size(); ++i) {
    const auto [start, index] = starts[i - 1];
    const at::Tensor& before = tensors[index];
    if (start != 0 &&
        start + torch_private::computeStorageNbytes(
                    before.sizes(), before.strides(), before.itemsize()) >
            starts[i].first) {
      return std::pair(std::min(index, starts[i].second),
                       std::max(index, starts[i].second));
    }
  }
  return std::nullopt;
}

void refuse_overlaps(at::TensorList params) {
  if (const auto pair = find_overlap(params)) {
    refuse("parameters ", pair->first, " and ", pair->second,
           " share memory, so they cannot be sharded; tie weights by using one "
           "tensor for both");
  }
}

}  // namespace costep::detail
