#pragma once

#include "costep/comm/operands.h"

namespace costep::detail {

/// Pieces as one tensor in which they start at `stride` bytes from each other,
/// or follow each other if there is no stride: themselves if they lie so, or
/// else room for a copy.
class Row {
 public:
  explicit Row(Pieces pieces, c10::Device device = c10::kCPU,
               std::int64_t stride = 0)
      : pieces_(pieces), stride_(stride) {
    const std::int64_t bytes =
        stride > 0 ? stride * std::ssize(pieces) : total_bytes(pieces);
    const std::optional<Piece> joined = join(pieces);
    room_ = joined && bytes > 0 && joined->bytes == bytes
                ? tensor_of(*joined)
                : scratch(bytes, device);
  }

  at::Tensor tensor(at::ScalarType dtype = at::kByte) const {
    return room_.numel() > 0 && dtype != at::kByte
               ? tensor_of(piece_of(room_), dtype)
               : room_;
  }

  /// The bytes of each piece, as c10d's all-to-all takes them.
  std::vector<std::int64_t> splits() const {
    const Sizes sizes = sizes_of(pieces_);
    return {sizes.begin(), sizes.end()};
  }

  /// Where a rank's piece goes in a row that has a stride.
  Piece place(int rank) const {
    return piece_of(room_).window(rank * stride_, stride_);
  }

  void pack() const {
    for_places(
        [](const Piece& piece, const Piece& at) { copy_into(at, piece); });
  }

  void unpack() const {
    for_places(
        [](const Piece& piece, const Piece& at) { copy_into(piece, at); });
  }

 private:
  void for_places(const auto& visit) const {
    std::int64_t offset = 0;
    for (const Piece& piece : pieces_) {
      visit(piece, piece_of(room_).window(offset, piece.bytes));
      offset += stride_ > 0 ? stride_ : piece.bytes;
    }
  }

  Pieces pieces_;
  std::int64_t stride_;
  at::Tensor room_;
};

/// The bytes of the longest piece.
inline std::int64_t longest_of(Pieces pieces) {
  return std::ranges::max(pieces, {}, &Piece::bytes).bytes;
}

}  // namespace costep::detail
