#include "costep/comm/call.h"

#include <array>
#include <cstring>
#include <numeric>

#include "costep/error.h"

namespace costep::detail {
namespace {

std::string describe(const Signature& signature) {
  std::string text = name_of(signature.op);
  if (signature.op == Op::kBarrier || signature.op >= Op::kSplit) {
    return text;
  }
  text += c10::str("(", signature.dtype);
  if (reduces(signature.op)) {
    text += c10::str(", ", name_of(signature.reduce));
  }
  if (signature.root >= 0) {
    text += c10::str(", root ", signature.root);
  }
  return text + (signature.direct ? ", on a GPU)" : ")");
}

std::string amount(const Signature& signature, std::int64_t bytes) {
  if (signature.op == Op::kAllocate) {
    return c10::str(bytes, " bytes");
  }
  return c10::str(bytes / c10::elementSize(signature.dtype), " elements");
}

template <class... Parts>
[[noreturn]] void disagree(const Parts&... parts) {
  throw CommError(c10::str("the ranks disagree: ", parts...));
}

void check_same_sizes(const Statement& a, const Statement& b) {
  for (std::size_t i = 0; i < std::min(a.sizes.size(), b.sizes.size()); ++i) {
    if (a.sizes[i] != b.sizes[i]) {
      disagree("in ", name_of(a.signature.op), ", rank ", a.rank, " has ",
               amount(a.signature, a.sizes[i]), " where rank ", b.rank, " has ",
               amount(b.signature, b.sizes[i]));
    }
  }
}

void check_pairs(std::span<const Statement> statements) {
  const std::size_t count = statements.size();
  for (std::size_t from = 0; from < count; ++from) {
    for (std::size_t to = 0; to < count; ++to) {
      const Statement& sender = statements[from];
      const std::int64_t expected = statements[to].sizes[count + from];
      if (sender.sizes[to] != expected) {
        disagree("in ", name_of(sender.signature.op), ", rank ", sender.rank,
                 " sends ", amount(sender.signature, sender.sizes[to]),
                 " to rank ", statements[to].rank, ", which expects ",
                 amount(sender.signature, expected));
      }
    }
  }
}

}  // namespace

const char* name_of(Op op) {
  static constexpr std::array kNames{
      "barrier", "broadcast", "all_reduce",     "reduce",     "all_gather",
      "gather",  "scatter",   "reduce_scatter", "all_to_all", "send",
      "recv",    "split",     "allocate"};
  return kNames.at(static_cast<std::size_t>(op));
}

const char* name_of(ReduceOp::Kind kind) {
  static constexpr std::array kNames{"sum", "avg",  "product",
                                     "min", "max",  "band",
                                     "bor", "bxor", "premul_sum"};
  return kNames.at(kind);
}

void copy_into(const Piece& to, const std::byte* from) {
  if (to.bytes > 0 && to.data != from) {
    std::memcpy(to.data, from, to.bytes);
  }
}

std::int64_t total_bytes(Pieces pieces) {
  std::int64_t total = 0;
  for (const Piece& piece : pieces) {
    total += piece.bytes;
  }
  return total;
}

PieceList cut_into_lines(const Piece& whole, std::int64_t count) {
  constexpr std::int64_t kLine = 64;
  const std::int64_t each =
      (whole.bytes + count * kLine - 1) / (count * kLine) * kLine;
  PieceList pieces;
  for (std::int64_t i = 0; i < count; ++i) {
    pieces.push_back(whole.window(i * each, each));
  }
  return pieces;
}

std::optional<Piece> join(Pieces pieces) {
  Piece whole;
  for (const Piece& piece : pieces) {
    if (whole.bytes == 0) {
      whole = piece;
    } else if (piece.bytes == 0 || (piece.data == whole.data + whole.bytes &&
                                    piece.storage == whole.storage)) {
      whole.bytes += piece.bytes;
    } else {
      return std::nullopt;
    }
  }
  return whole;
}

void check_root(const char* op, int root, int size) {
  if (root < 0 || root >= size) {
    refuse(op, ": the root is ", root, ", but the group has ranks 0 to ",
           size - 1);
  }
}

std::vector<std::int64_t> rows_by_rank(const char* op, c10::IntArrayRef shape,
                                       c10::IntArrayRef splits, int size) {
  if (shape.empty()) {
    refuse(op, ": a tensor has no dimension to split");
  }
  const std::int64_t rows = shape[0];
  if (splits.empty()) {
    if (rows % size != 0) {
      refuse(op, ": ", rows, " rows do not divide evenly among ", size,
             " ranks; pass split sizes");
    }
    std::vector<std::int64_t> shares(size, rows / size);
    return shares;
  }
  const auto fits = [rows](std::int64_t split) {
    return split >= 0 && split <= rows;
  };
  if (std::ssize(splits) != size || !std::ranges::all_of(splits, fits) ||
      std::reduce(splits.begin(), splits.end()) != rows) {
    refuse(op, ": expected ", size, " split sizes that add up to ", rows,
           " rows, but got ", splits);
  }
  return splits.vec();
}

bool reduces(Op op) {
  return op == Op::kAllReduce || op == Op::kReduce || op == Op::kReduceScatter;
}

kernels::Combine combine_of(ReduceOp::Kind kind) {
  using enum kernels::Combine;
  static constexpr std::array kCombines{kSum, kSum, kProduct, kMin, kMax,
                                        kAnd, kOr,  kXor,     kSum};
  return kCombines.at(kind);
}

kernels::Reduction Call::reduction() const {
  return {combine_of(signature.reduce),
          signature.reduce == ReduceOp::kAvg,
          {shares.begin(), shares.end()}};
}

std::string Call::describe() const {
  return part_of != nullptr
             ? part_of->describe()
             : c10::str(name_of(signature.op), " (call ", number, ")");
}

Sizes sizes_of(Pieces first, Pieces second) {
  Sizes sizes;
  for (const Pieces pieces : {first, second}) {
    for (const Piece& piece : pieces) {
      sizes.push_back(piece.bytes);
    }
  }
  return sizes;
}

void check_agreement(std::span<const Statement> statements, bool pairwise) {
  const Statement& first = statements.front();
  for (const Statement& other : statements.subspan(1)) {
    Signature unpacked = other.signature;
    unpacked.layout = first.signature.layout;
    if (unpacked != first.signature) {
      disagree("rank ", first.rank, " called ", describe(first.signature),
               ", but rank ", other.rank, " called ",
               describe(other.signature));
    }
    if (!pairwise) {
      check_same_sizes(first, other);
    }
    if (other.signature != first.signature ||
        other.sizes.size() != first.sizes.size()) {
      disagree("in ", name_of(first.signature.op), ", the arguments of rank ",
               first.rank, " and rank ", other.rank,
               " differ in number, shape or layout");
    }
  }
  if (pairwise) {
    check_pairs(statements);
  }
}

}  // namespace costep::detail
