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

  /// Nodes tagged "keep" stand for their counterparts in `present`.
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

  at::Tensor read_tensor(const Json& node);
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
};

}  // namespace costep::checkpoint::detail
