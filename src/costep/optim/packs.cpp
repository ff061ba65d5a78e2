#include "costep/optim/packs.h"

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/cat.h>

#include "costep/base/torch_private.h"

namespace costep::detail {
namespace {

/// Long enough to hide a GPU's launches. A rule's temporaries are a few times
/// it.
constexpr std::int64_t kPackElements = 1 << 22;

/// Elements of `tensor` in the order of memory. It bypasses the dispatcher,
/// which would take longer than the update of a small tensor.
at::Tensor stretch_of(const at::Tensor& tensor, std::int64_t begin,
                      std::int64_t count) {
  at::Tensor view = torch_private::make_tensor<c10::TensorImpl>(
      c10::TensorImpl::VIEW, c10::Storage(tensor.storage()), tensor.key_set(),
      tensor.dtype());
  view.unsafeGetTensorImpl()->set_storage_offset(tensor.storage_offset() +
                                                 begin);
  view.unsafeGetTensorImpl()->set_sizes_contiguous({count});
  return view;
}

void run_pack(const std::vector<TensorRow>& columns, std::size_t first_written,
              c10::function_ref<void(const TensorRow&)> work) {
  const bool in_place = columns[0].size() == 1;
  TensorRow packs;
  for (const TensorRow& column : columns) {
    packs.push_back(in_place ? column[0] : at::cat(column));
  }
  work(packs);
  for (std::size_t c = first_written; !in_place && c < columns.size(); ++c) {
    TensorRow results;
    std::int64_t at = 0;
    for (const at::Tensor& stretch : columns[c]) {
      results.push_back(stretch_of(packs[c], at, stretch.numel()));
      at += stretch.numel();
    }
    at::_foreach_copy_(columns[c], results);
  }
}

}  // namespace

void for_each_pack(std::span<const TensorRow> rows, std::size_t first_written,
                   c10::function_ref<void(const TensorRow&)> work) {
  std::vector<TensorRow> open;
  std::int64_t filled = 0;
  const auto add = [](std::vector<TensorRow>& columns, const TensorRow& row,
                      std::int64_t begin, std::int64_t count) {
    columns.resize(row.size());
    for (std::size_t c = 0; c < row.size(); ++c) {
      columns[c].push_back(stretch_of(row[c], begin, count));
    }
  };
  for (const TensorRow& row : rows) {
    const std::int64_t size = row[0].numel();
    if (size >= kPackElements / 4) {  // a copy would cost more than it saves
      for (std::int64_t at = 0; at < size; at += kPackElements) {
        std::vector<TensorRow> alone;
        add(alone, row, at, std::min(kPackElements, size - at));
        run_pack(alone, first_written, work);
      }
    } else if (size > 0) {
      if (filled + size > kPackElements) {
        run_pack(std::exchange(open, {}), first_written, work);
        filled = 0;
      }
      add(open, row, 0, size);
      filled += size;
    }
  }
  if (filled > 0) {
    run_pack(open, first_written, work);
  }
}

}  // namespace costep::detail
