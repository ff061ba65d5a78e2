#pragma once

#include <filesystem>
#include <set>

#include "costep/checkpoint/io/tensors.h"

namespace costep::checkpoint::detail {

/// Turns one process's values into nodes of the tree, and writes their tensors
/// to its file. It holds the tensors themselves, not copies.
class Writer {
 public:
  /// With `compares`, nodes have their checksums before anything is written, so
  /// that ranks can tell which of them are equal.
  Writer(std::filesystem::path directory, std::string id, std::string file,
         bool compares);

  Json encode(const Value& value, const std::string& path, int depth = 0);

  /// The node for `run`: the elements from `begin` on, in the order of memory,
  /// of a tensor with `sizes` and `strides`.
  Json encode_shard(const at::Tensor& run, std::int64_t begin,
                    at::IntArrayRef sizes, at::IntArrayRef strides,
                    const std::string& path);

  /// Writes the tensors under `keys`. Call one of these two, once.
  void write(const Json::Array& keys);

  /// Writes every tensor, and completes its pieces in `tree`.
  void write_all(Json& tree);

  /// A request for another process to write nodes at `paths`; see remote.h.
  std::string delegate(Json::Array paths);

  /// The nodes in the reply to such a request.
  Json::Array adopt(const std::string& reply);

  /// What the encoded values have declared.
  const Policies& policies() const { return policies_; }

  /// The files of this writer and its delegates, as in Manifest::files.
  const Json::Object& files() const { return files_; }

 private:
  struct Item {
    at::Tensor tensor;
    const Dtype* dtype;
    std::string checksum;
  };

  /// Where in memory a tensor's elements are, and what they mean.
  using Identity =
      std::tuple<const void*, const Dtype*, bool, bool, int,
                 std::vector<std::int64_t>, std::vector<std::int64_t>>;

  Json encode_data(const Value& value, const std::string& path, int depth);
  Piece add(const at::Tensor& tensor, const Dtype& dtype,
            const std::string& path);

  std::filesystem::path directory_;
  std::string id_;
  std::string file_;
  bool compares_;
  std::map<std::string, Item> items_;     // by key
  std::map<Identity, std::string> keys_;  // so tied tensors are stored once
  int delegates_ = 0;
  Policies policies_;
  Json::Object files_;
};

}  // namespace costep::checkpoint::detail
