#include "costep/comm/operands.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>

#include "costep/base/torch_private.h"
#include "costep/comm/group_state.h"
#include "costep/comm/network/backends.h"

namespace costep::detail {
namespace {

bool overlap(const Piece& a, const Piece& b) {
  return a.bytes > 0 && b.bytes > 0 && a.data < b.data + b.bytes &&
         b.data < a.data + a.bytes;
}

}  // namespace

Operands::Operands(GroupState& group, Op op, ReduceOp reduce)
    : signature{.op = op, .reduce = reduce.kind},
      group_(&group),
      reduce_(reduce) {}

void Operands::set_root(int root) {
  check_root(name_of(signature.op), root, group_->size);
  signature.root = root;
}

void Operands::check(const at::Tensor& tensor, bool written) {
  if (!tensor.defined()) {
    refuse("a tensor is undefined");
  }
  if (!tensor.is_cpu() && !is_gpu(tensor.device())) {
    refuse("a tensor is on ", tensor.device(),
           ", but must be on the CPU or a GPU");
  }
  if (tensor.layout() != at::kStrided || tensor.is_quantized() ||
      tensor.is_nested() || !tensor.has_storage() ||
      tensor.unsafeGetTensorImpl()->is_python_dispatch()) {
    refuse(
        "only plain dense tensors are supported, not a sparse, quantized or "
        "nested one, or a subclass");
  }
  if (written && !tensor.is_contiguous() &&
      at::has_internal_overlap(tensor) == at::MemOverlap::Yes) {
    refuse("an output's elements share memory; clone() it first");
  }
  const at::ScalarType dtype = tensor.scalar_type();
  if (typed_ && dtype != signature.dtype) {
    refuse("the tensors must have one dtype, but have ", signature.dtype,
           " and ", dtype);
  }
  if (!std::exchange(typed_, true)) {
    choose_route(tensor);
  } else if (stream ? tensor.device() != stream->device() : !tensor.is_cpu()) {
    refuse("the tensors must be on one device, but are on ",
           stream ? stream->device() : at::kCPU, " and ", tensor.device());
  }
}

void Operands::choose_route(const at::Tensor& first) {
  const at::ScalarType dtype = signature.dtype = first.scalar_type();
  const Op op = signature.op;
  if (reduces(op)) {
    const bool scales =
        reduce_.kind == ReduceOp::kAvg || reduce_.kind == ReduceOp::kPremulSum;
    if (!kernels::can_reduce(combine_of(reduce_.kind), dtype) ||
        (scales && c10::isIntegralType(dtype, /*includeBool=*/true))) {
      refuse("the operation ", name_of(reduce_.kind), " is not defined for ",
             dtype, scales ? "; sum, and then scale the result" : "");
    }
  }
  if (first.is_cpu()) {
    return;
  }
  if (Detour::is_adrift() && !group_->is_rehearsal()) {
    refuse("a tensor is on ", first.device(),
           ", but async() was given none there, and so follows no stream");
  }
  stream = current_stream(first.device());
  group_->side_streams.join(first.device());
  // NCCL's messages have no tags, and need to name their source.
  signature.direct = group_->direct() != nullptr && op != Op::kSend &&
                     op != Op::kRecv &&
                     (!reduces(op) || gpu_backend_reduces(reduce_.kind, dtype));
}

Piece Operands::add(const at::Tensor& tensor, bool read, bool written) {
  check(tensor, written);
  if (!tensor._is_zerotensor() && tensor.is_contiguous() &&
      tensor.numel() > 0 &&
      tensor.storage().nbytes() <
          tensor.storage_offset() * tensor.itemsize() + tensor.nbytes()) {
    refuse("a tensor's storage has been freed or shrunk");
  }
  if (group_->is_rehearsal()) {
    static std::byte nowhere;  // only the length of the piece is used
    return {&nowhere, static_cast<std::int64_t>(tensor.nbytes())};
  }
  const bool scaled = read && reduce_.kind == ReduceOp::kPremulSum;
  const bool staged = stream && !signature.direct;
  at::Tensor dense = tensor;
  if (scaled || staged || !tensor.is_contiguous() || tensor.is_conj() ||
      tensor.is_neg() || tensor._is_zerotensor()) {
    const at::AutoDispatchBelowADInplaceOrView untracked;
    dense = staged ? empty_pinned(tensor.sizes(), signature.dtype)
                   : at::empty(tensor.sizes(), tensor.options());
    if (read) {
      dense.copy_(tensor);
    }
    if (scaled) {
      dense.mul_(reduce_.factor);
    }
  }
  const Piece piece = piece_of(dense);
  input_bytes += read ? piece.bytes : 0;
  entries_.push_back({written ? tensor : at::Tensor(), std::move(dense)});
  return piece;
}

PieceList Operands::add_list(at::TensorList tensors, bool read) {
  if (std::ssize(tensors) != group_->size) {
    refuse("expected a list of ", group_->size, read ? " inputs" : " outputs",
           ", one a rank, but got ", tensors.size());
  }
  PieceList pieces;
  for (const at::Tensor& tensor : tensors) {
    pieces.push_back(add(tensor, read, !read));
  }
  return pieces;
}

void Operands::separate(Pieces outputs, std::span<Piece> inputs,
                        const Piece& own_output, const Piece& own_input) {
  for (Piece& input : inputs) {
    const auto clashes = [&](const Piece& output) {
      return overlap(input, output) &&
             (&input != &own_input || &output != &own_output ||
              input.data != output.data);
    };
    if (!group_->is_rehearsal() && std::ranges::any_of(outputs, clashes)) {
      entries_.push_back({{}, scratch(input.bytes, device())});
      const Piece copy = piece_of(entries_.back().dense);
      copy_into(copy, input);
      input = copy;
    }
  }
}

void Operands::expect_equal(const Piece& output, const Piece& input) const {
  if (output.bytes != input.bytes) {
    const std::size_t item = c10::elementSize(signature.dtype);
    refuse("this rank's own part has ", input.bytes / item,
           " elements in the input but ", output.bytes / item,
           " in the output");
  }
}

void Operands::finish() const {
  const c10::OptionalStreamGuard on_stream(stream);
  for (const auto& [written, dense] : entries_) {
    if (!written.defined()) {
      continue;
    }
    if (!written.is_same(dense)) {
      const at::AutoDispatchBelowADInplaceOrView untracked;
      // PyTorch reuses pinned memory only once such a copy has ended.
      written.copy_(dense, /*non_blocking=*/true);
    }
    note_write(written);
  }
}

void note_write(const at::Tensor& tensor) {
  if (!tensor.is_inference()) {
    tensor.unsafeGetTensorImpl()->bump_version();
  }
}

Piece piece_of(const at::Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.data_ptr()),
          static_cast<std::int64_t>(tensor.nbytes()),
          tensor.storage().unsafeGetStorageImpl()};
}

at::Tensor scratch(std::int64_t bytes, c10::Device device) {
  if (device.is_cpu()) {
    return torch_private::empty_cpu({bytes}, at::kByte);
  }
  return at::empty({bytes}, at::device(device).dtype(at::kByte));
}

at::Tensor tensor_of(const Piece& piece, at::ScalarType dtype) {
  if (piece.bytes == 0) {
    return torch_private::empty_cpu({0}, dtype);
  }
  // The storage itself, and no alias: a GPU's allocator knows memory by it.
  c10::Storage storage(
      c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(piece.storage));
  const auto item = static_cast<std::int64_t>(c10::elementSize(dtype));
  const std::int64_t offset =
      piece.data - static_cast<const std::byte*>(storage.data());
  const c10::DispatchKeySet keys(
      c10::computeDispatchKey(dtype, at::kStrided, storage.device()));
  at::Tensor tensor = torch_private::make_tensor<c10::TensorImpl>(
      std::move(storage), keys, c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous({piece.bytes / item});
  tensor.unsafeGetTensorImpl()->set_storage_offset(offset / item);
  return tensor;
}

void copy_into(const Piece& to, const Piece& from) {
  if (to.bytes == 0 || to.storage->device().is_cpu()) {
    copy_into(to, from.data);
  } else if (to.data != from.data) {
    tensor_of(to).copy_(tensor_of(from));
  }
}

PieceList cut_evenly(const Piece& whole, int count) {
  PieceList pieces;
  const std::int64_t each = whole.bytes / count;
  for (int i = 0; i < count; ++i) {
    pieces.push_back(whole.window(i * each, each));
  }
  return pieces;
}

}  // namespace costep::detail
