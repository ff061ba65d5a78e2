// Writer's and Reader's methods for distributed tensors.

#include "costep/checkpoint/io/distributed.h"

#include <c10/core/InferenceMode.h>

#include "costep/checkpoint/io/reader.h"
#include "costep/checkpoint/io/writer.h"

namespace costep::checkpoint::detail {
namespace {

/// The part that two boxes share; it may be empty.
Box overlap_of(const Box& a, const Box& b) {
  Box both = a;
  for (std::size_t dim = 0; dim < a.sizes.size(); ++dim) {
    both.offsets[dim] = std::max(a.offsets[dim], b.offsets[dim]);
    const std::int64_t end =
        std::min(a.offsets[dim] + a.sizes[dim], b.offsets[dim] + b.sizes[dim]);
    both.sizes[dim] = std::max<std::int64_t>(end - both.offsets[dim], 0);
  }
  return both;
}

/// The view of `tensor` that starts at `offsets` and has the shape `sizes`.
at::Tensor view_of_box(at::Tensor tensor, at::IntArrayRef offsets,
                       at::IntArrayRef sizes) {
  for (std::int64_t dim = 0; dim < std::ssize(sizes); ++dim) {
    tensor = tensor.narrow(dim, offsets[dim], sizes[dim]);
  }
  return tensor;
}

/// The view of `inner` in a tensor that holds `outer`.
at::Tensor view_within(const at::Tensor& tensor, const Box& outer, Box inner) {
  std::ranges::transform(inner.offsets, outer.offsets, inner.offsets.begin(),
                         std::minus{});
  return view_of_box(tensor, inner.offsets, inner.sizes);
}

}  // namespace

DistributedTensors& distributed_tensors() {
  static DistributedTensors known{};
  return known;
}

std::optional<LocalPart> local_part_of(const at::Tensor& tensor) {
  const auto local_part = distributed_tensors().local_part;
  return local_part != nullptr && tensor.defined() &&
                 tensor.key_set().has(c10::DispatchKey::Python)
             ? local_part(tensor)
             : std::nullopt;
}

Json Writer::encode_distributed(const LocalPart& part, at::IntArrayRef sizes,
                                const std::string& path) {
  if (part.owners.empty()) {
    return encode(part.tensor, path);
  }
  Record record{.dtype = &dtype_of(part.tensor, path),
                .shape = sizes.vec(),
                .whole = c10::str("'", path, "' on ranks ", part.owners)};
  // The stages of a pipeline have different tensors at one path, but they also
  // have different owners.
  for (const LocalPart::Cell& cell : part.cells) {
    const at::Tensor view =
        view_of_box(part.tensor, cell.offsets, cell.box.sizes);
    record.pieces.emplace_back(add(view, path)).box = cell.box;
  }
  return tagged(kShardTag, record.to_json());
}

void Reader::read_box(const Record& record, const Box& box,
                      const at::Tensor& target) {
  for (const Piece& piece : record.pieces) {
    const Box& stored = piece.box.value();
    const Box both = overlap_of(stored, box);
    if (size_of(both.sizes) > 0) {
      const at::Tensor values =
          read_range({record.dtype, stored.sizes, {}, {piece}}, 0, piece.end);
      view_within(target, box, both)
          .copy_(view_within(values.view(stored.sizes), stored, both));
    }
  }
}

at::Tensor Reader::read_like(const Json& node, const at::Tensor& model) {
  const Record record = first_record(node);
  const auto part = model.defined() && model.dim() > 0 &&
                            model.sizes() == at::IntArrayRef(record.shape)
                        ? local_part_of(model)
                        : std::nullopt;
  if (!part) {
    return read_tensor(node);
  }
  const c10::InferenceMode ordinary_tensors(false);
  const at::Tensor local =
      vector_to_fill(part->tensor.numel(), scalar_type_of(*record.dtype))
          .resize_(part->tensor.sizes());
  const at::Tensor whole = tag_of(node) == kTensorTag && record.has_boxes()
                               ? at::Tensor()
                               : read_tensor(node);
  for (const auto& [box, offsets] : part->cells) {
    const at::Tensor target = view_of_box(local, offsets, box.sizes);
    if (whole.defined()) {
      target.copy_(view_of_box(whole, box.offsets, box.sizes));
    } else {
      read_box(record, box, target);
    }
  }
  return distributed_tensors().divided_like(model, local);
}

}  // namespace costep::checkpoint::detail
