#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace costep::detail {

/// A checksum of a dense tensor's dtype and bits, in the order of its memory,
/// chained onto `seed`. The tensor may be undefined. It waits for a GPU.
std::uint64_t digest_of(const at::Tensor& tensor, std::uint64_t seed = 0);

/// A checksum of bytes.
std::uint64_t digest_of_bytes(const void* data, std::size_t bytes);

}  // namespace costep::detail
