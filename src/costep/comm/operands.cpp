#include "costep/comm/operands.h"

#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>

namespace costep::detail {
namespace {

bool overlap(const Piece& a, const Piece& b) {
  return a.bytes > 0 && b.bytes > 0 && a.data < b.data + b.bytes &&
         b.data < a.data + a.bytes;
}

}  // namespace

Operands::Operands(Op op, int group_size, ReduceOp reduce)
    : signature{.op = op, .reduce = reduce.kind},
      group_size_(group_size),
      reduce_(reduce) {}

void Operands::set_root(int root) {
  check_root(name_of(signature.op), root, group_size_);
  signature.root = root;
}

void Operands::check(const at::Tensor& tensor, bool written) {
  if (!tensor.defined()) {
    refuse("a tensor is undefined");
  }
  if (!tensor.is_cpu()) {
    refuse("a tensor is on ", tensor.device(),
           ", but only CPU tensors are supported");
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
  if (!std::exchange(typed_, true) && reduces(signature.op)) {
    const bool scales =
        reduce_.kind == ReduceOp::kAvg || reduce_.kind == ReduceOp::kPremulSum;
    if (!kernels::can_reduce(combine_of(reduce_.kind), dtype) ||
        (scales && c10::isIntegralType(dtype, /*includeBool=*/true))) {
      refuse("the operation ", name_of(reduce_.kind), " is not defined for ",
             dtype);
    }
  }
  signature.dtype = dtype;
}

Piece Operands::add(const at::Tensor& tensor, bool read, bool written) {
  check(tensor, written);
  const bool scaled = read && reduce_.kind == ReduceOp::kPremulSum;
  at::Tensor dense = tensor;
  if (scaled || !tensor.is_contiguous() || tensor.is_conj() ||
      tensor.is_neg() || tensor._is_zerotensor()) {
    const at::AutoDispatchBelowADInplaceOrView untracked;
    dense = at::detail::empty_cpu(tensor.sizes(), signature.dtype);
    if (read) {
      dense.copy_(tensor);
    }
    if (scaled) {
      dense.mul_(reduce_.factor);
    }
  }
  const Piece piece = piece_of(dense);
  if (piece.bytes > 0 &&
      piece.storage->nbytes() <
          dense.storage_offset() * dense.itemsize() + piece.bytes) {
    refuse("a tensor's storage has been freed or shrunk");
  }
  input_bytes += read ? piece.bytes : 0;
  entries_.push_back({written ? tensor : at::Tensor(), std::move(dense)});
  return piece;
}

PieceList Operands::add_list(at::TensorList tensors, bool read) {
  if (std::ssize(tensors) != group_size_) {
    refuse("expected a list of ", group_size_, read ? " inputs" : " outputs",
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
    if (std::ranges::any_of(outputs, clashes)) {
      entries_.push_back({{}, scratch(input.bytes)});
      const Piece copy = piece_of(entries_.back().dense);
      copy_into(copy, input.data);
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
  for (const auto& [written, dense] : entries_) {
    if (!written.defined()) {
      continue;
    }
    if (!written.is_same(dense)) {
      const at::AutoDispatchBelowADInplaceOrView untracked;
      written.copy_(dense);
    }
    if (!written.is_inference()) {
      written.unsafeGetTensorImpl()->bump_version();
    }
  }
}

Piece piece_of(const at::Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.data_ptr()),
          static_cast<std::int64_t>(tensor.nbytes()),
          tensor.storage().unsafeGetStorageImpl()};
}

at::Tensor scratch(std::int64_t bytes) {
  return at::detail::empty_cpu({bytes}, at::kByte);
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
