#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

#include "costep/comm/call.h"
#include "costep/error.h"

namespace costep::detail {

class GroupState;

/// Checks the tensors of one call and presents them as pieces. A tensor whose
/// elements are not consecutive is stood in for by a copy. So is one on a GPU,
/// in pinned memory, unless the group has a back end that takes it there.
class Operands {
 public:
  Operands(GroupState& group, Op op, ReduceOp reduce = {});

  /// Checks and records the root.
  void set_root(int root);

  /// Checks a tensor without using it. `written` says that it will be changed.
  void check(const at::Tensor& tensor, bool written);

  Piece input(const at::Tensor& tensor) { return add(tensor, true, false); }
  Piece output(const at::Tensor& tensor) { return add(tensor, false, true); }
  Piece in_place(const at::Tensor& tensor) { return add(tensor, true, true); }

  /// A tensor for each rank.
  PieceList inputs(at::TensorList tensors) { return add_list(tensors, true); }
  PieceList outputs(at::TensorList tensors) { return add_list(tensors, false); }

  /// Replaces inputs that overlap an output by copies, but lets `own_input`
  /// coincide with `own_output`.
  void separate(Pieces outputs, std::span<Piece> inputs,
                const Piece& own_output, const Piece& own_input);

  /// Refuses unless two pieces that correspond are equally large.
  void expect_equal(const Piece& output, const Piece& input) const;

  /// Copies the results out of the stand-ins, and tells autograd of the writes.
  /// Any thread may call this: copies go to the stream of the call.
  void finish() const;

  /// Where the pieces are.
  c10::Device device() const {
    return signature.direct ? stream->device() : c10::kCPU;
  }

  /// Throws a UsageError that names the call.
  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    detail::refuse(name_of(signature.op), ": ", parts...);
  }

  Signature signature;
  std::int64_t input_bytes = 0;
  std::optional<c10::Stream> stream;  ///< if the tensors are on a GPU

 private:
  struct Entry {
    at::Tensor written;  // the caller's tensor, if the call changes it
    at::Tensor dense;
  };

  void choose_route(const at::Tensor& first);
  Piece add(const at::Tensor& tensor, bool read, bool written);
  PieceList add_list(at::TensorList tensors, bool read);

  GroupState* group_;
  ReduceOp reduce_;
  bool typed_ = false;
  c10::SmallVector<Entry, 4> entries_;
};

/// Tells autograd that the elements of `tensor` have changed.
void note_write(const at::Tensor& tensor);

/// The bytes of a contiguous tensor.
Piece piece_of(const at::Tensor& tensor);

/// An uninitialised tensor of bytes.
at::Tensor scratch(std::int64_t bytes, c10::Device device = c10::kCPU);

/// A vector over `piece` that keeps its storage alive, because c10d may go on
/// using it after we have given up waiting. An empty one is on the CPU.
at::Tensor tensor_of(const Piece& piece, at::ScalarType dtype = at::kByte);

/// Copies between equally large pieces on one device, unless they coincide.
void copy_into(const Piece& to, const Piece& from);

/// `whole`, cut into `count` equal pieces.
PieceList cut_evenly(const Piece& whole, int count);

}  // namespace costep::detail
