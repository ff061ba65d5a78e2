#pragma once

// A tensor's node lists its *pieces*, and each piece names a file and a *key*
// in that file. Encoding only sets the keys, and remembers the tensors. The
// checksums come next. The merge then chooses a file for each piece, so that
// what several ranks hold is written once, and write() gets this rank's keys.
// A process that is alone does all of that in write_all().

#include <filesystem>

#include "costep/checkpoint/io/distributed.h"
#include "costep/checkpoint/io/tensors.h"

namespace costep::checkpoint::detail {

/// Turns one process's values into nodes of the tree, and writes their tensors
/// to its file. It holds the tensors themselves, unless it is told to copy.
class Writer {
 public:
  Writer(std::filesystem::path directory, std::string id, std::string file);

  Json encode(const Value& value, const std::string& path, int depth = 0);

  /// The node for `run`: the elements from `begin` on, in the order of memory,
  /// of a tensor with `sizes` and `strides`.
  Json encode_shard(const at::Tensor& run, std::int64_t begin,
                    at::IntArrayRef sizes, at::IntArrayRef strides,
                    const std::string& path);

  /// The key under which `tensor` is held. A new one is named after `path`.
  std::string key_of(const at::Tensor& tensor, const std::string& path);

  /// Once all is encoded, replaces the tensors by copies, so that their owners
  /// may change them. Those lie in `buffers`, which are reused where they fit.
  void copy_tensors(std::vector<at::Tensor>& buffers);

  /// Gives the pieces in `tree` their checksums before anything is written, so
  /// that ranks can tell which of them are equal.
  void add_checksums(Json& tree);
  const std::string& checksum_of(const std::string& key);

  /// Writes the tensors under `keys`. Call one of these two, once.
  void write(const Json::Array& keys);

  /// Writes every tensor, and completes its pieces in `tree`.
  void write_all(Json& tree);

  /// In place of those two, after copy_tensors() and add_checksums().
  Pool pool() const;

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
    std::string checksum;  ///< empty until it is needed
  };

  /// Where in memory a tensor's elements are, and what they mean.
  using Identity =
      std::tuple<const void*, const Dtype*, bool, bool, int,
                 std::vector<std::int64_t>, std::vector<std::int64_t>>;

  Json encode_data(const Value& value, const std::string& path, int depth);
  Json encode_distributed(const LocalPart& part, at::IntArrayRef sizes,
                          const std::string& path);
  Piece add(const at::Tensor& tensor, const std::string& path);

  std::filesystem::path directory_;
  std::string id_;
  std::string file_;
  bool has_copies_ = false;
  std::map<std::string, Item> items_;     // by key
  std::map<Identity, std::string> keys_;  // so tied tensors are stored once
  int delegates_ = 0;
  Policies policies_;
  Json::Object files_;
};

}  // namespace costep::checkpoint::detail
