#pragma once

// A safetensors file is the length of a JSON header in 8 bytes, that header,
// and then the tensors' bytes without gaps.

#include <map>
#include <span>

#include "costep/checkpoint/format/json.h"

namespace costep::checkpoint::detail {

/// A type of element. A complex one is stored as two of its real type.
struct Dtype {
  std::string_view name;    ///< in PyTorch
  std::string_view stored;  ///< in safetensors
  std::int64_t bytes;

  bool is_complex() const { return name.starts_with("complex"); }
  bool is_inexact() const {
    return stored.starts_with('F') || stored.starts_with("BF");
  }
};

/// Refuses a type that a checkpoint cannot hold.
const Dtype& dtype_named(std::string_view name);

/// `item_bytes` times the product of `shape`. Refuses an overflow.
std::int64_t size_of(std::span<const std::int64_t> shape,
                     std::int64_t item_bytes = 1);

/// A tensor in a file. Its offsets count from the end of the header.
struct HeaderEntry {
  std::string dtype;
  std::vector<std::int64_t> shape;
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

using Header = std::map<std::string, HeaderEntry, std::less<>>;

inline constexpr std::int64_t kLengthBytes = 8;
inline constexpr const char* kMetadataKey = "__metadata__";

/// The bytes of a file up to its first tensor.
std::string format_header(const Header& header);

/// Their number, given the start of a file of `file_bytes`.
std::int64_t header_bytes(std::string_view start, std::int64_t file_bytes);

/// Refuses a header unless its tensors cover the rest of the file exactly.
Header parse_header(std::string_view start, std::int64_t file_bytes);

}  // namespace costep::checkpoint::detail
