#pragma once

#include "costep/checkpoint/format/tree.h"
#include "costep/checkpoint/value.h"

namespace costep::checkpoint::detail {

using costep::detail::refuse;

/// How much passes between memory and a file at a time. It stays in the cache
/// while it is checksummed.
inline constexpr std::int64_t kChunkBytes = 256 << 10;

/// Pieces in memory, as vectors of bytes, under the names that pool_name()
/// gives.
using Pool = std::map<std::string, at::Tensor>;

/// Pieces with equal contents have one name, which starts with their length.
inline std::string pool_name(std::int64_t bytes, const std::string& checksum) {
  return c10::str(bytes, ":", checksum);
}

/// Refuses a tensor, at `path`, that a checkpoint cannot hold.
const Dtype& dtype_of(const at::Tensor& tensor, const std::string& path);

at::ScalarType scalar_type_of(const Dtype& dtype);

/// Record::order for the memory of a tensor without gaps.
std::vector<std::int64_t> order_of(at::IntArrayRef sizes,
                                   at::IntArrayRef strides);

/// An uninitialised vector on the CPU, which is about to be filled.
at::Tensor vector_to_fill(std::int64_t length, at::ScalarType type);

/// The same value, in tensors of its own.
Value deep_copy(Value value);

/// Refuses a `saved` tensor that copy_() would broadcast or truncate. Only with
/// `converts` may floating-point types differ.
void check_fit(const at::Tensor& target, const at::Tensor& saved,
               std::string_view name, bool converts);

/// Checks as above, and copies without recording a gradient.
void copy_into(const at::Tensor& target, const at::Tensor& saved,
               std::string_view name, bool converts);

}  // namespace costep::checkpoint::detail
