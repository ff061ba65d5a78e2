#pragma once

#include "costep/checkpoint/io/file.h"
#include "costep/checkpoint/io/tensors.h"

namespace costep::checkpoint::detail {

/// Turns resolved nodes into values, in new tensors on the CPU. It verifies
/// every byte that it reads.
class Reader {
 public:
  /// The last two are those of the Manifest.
  Reader(std::filesystem::path directory, std::string id, Json files);

  /// Reads from memory. Zeros stand in for the pieces that `pool` lacks.
  explicit Reader(const Pool& pool) : pool_(&pool) {}

  /// The names of those pieces.
  const std::set<std::string>& missing() const { return missing_; }

  /// Nodes tagged "keep" stand for their counterparts in `present`. A
  /// distributed tensor there divides every tensor of its shape in its node.
  Value decode(const Json& node, const Value* present = nullptr);

  /// The elements from `begin` to `end`, in the order of memory, that the
  /// node's tensor would have with `strides`. Refuses other `sizes`.
  at::Tensor read_run(const Json& node, at::IntArrayRef sizes,
                      at::IntArrayRef strides, std::int64_t begin,
                      std::int64_t end);

  /// A request for another process to load `nodes`; see remote.h.
  std::string delegate(Json::Array nodes) const;

 private:
  struct Contents {
    Header header;
    std::int64_t start = 0;  // of the tensors
  };

  /// Of a tensor, or of the first term of a mean.
  static Record first_record(const Json& node);

  at::Tensor read_tensor(const Json& node);
  at::Tensor read_like(const Json& node, const at::Tensor& model);
  void read_box(const Record& record, const Box& box, const at::Tensor& target);
  at::Tensor read_held(const Record& record, std::int64_t begin,
                       std::int64_t end);
  at::Tensor read_range(const Record& record, std::int64_t begin,
                        std::int64_t end);
  Value decode_tagged(const Json& node, const Value* present);

  /// The offset of a piece in its file.
  std::int64_t locate(const Record& record, const Piece& piece);
  std::filesystem::path path_of(const std::string& file) const;

  std::filesystem::path directory_;
  std::string id_;
  Json files_;
  std::map<std::string, Contents> contents_;  // by file
  const Pool* pool_ = nullptr;
  std::set<std::string> missing_;
};

}  // namespace costep::checkpoint::detail
