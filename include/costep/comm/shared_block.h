#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

namespace costep {

/// This rank's part of one allocation in a group's arena. It starts as zeros,
/// aligned to a cache line or more, and lives while a handle or tensor does.
class SharedBlock {
 public:
  SharedBlock() = default;
  SharedBlock(std::shared_ptr<std::byte> data, std::int64_t bytes,
              std::vector<std::ptrdiff_t> copies)
      : data_(std::move(data)), bytes_(bytes), copies_(std::move(copies)) {}

  std::byte* data() const { return data_.get(); }
  std::int64_t bytes() const { return bytes_; }

  /// The distance in bytes from this part to each rank's, in rank order; only a
  /// zero if the group shares no memory. Order direct accesses with barriers.
  std::span<const std::ptrdiff_t> copies() const { return copies_; }

  /// A tensor that starts `offset` bytes into the part. Its Storage covers that
  /// tensor alone, so saving it does not save the block.
  at::Tensor tensor(std::int64_t offset, at::IntArrayRef sizes,
                    at::IntArrayRef strides, at::ScalarType dtype) const;

  /// The same, contiguous.
  at::Tensor tensor(std::int64_t offset, at::IntArrayRef sizes,
                    at::ScalarType dtype) const;

 private:
  std::shared_ptr<std::byte> data_;
  std::int64_t bytes_ = 0;
  std::vector<std::ptrdiff_t> copies_;
};

}  // namespace costep
