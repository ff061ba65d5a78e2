#pragma once

#include <span>
#include <string>
#include <vector>

#include "costep/comm/group.h"

namespace costep::detail {

/// Tensors in the arena start on cache lines, and shards end on them.
inline constexpr std::int64_t kLineBytes = 64;

/// The bytes of `param`, rounded up to whole cache lines.
inline std::int64_t padded_bytes(const at::Tensor& param) {
  return (static_cast<std::int64_t>(param.nbytes()) + kLineBytes - 1) /
         kLineBytes * kLineBytes;
}

/// The strides of `param` with any gaps closed.
std::vector<std::int64_t> dense_strides(const at::Tensor& param);

/// A parameter whose gradient is reduced.
struct Trainable {
  std::string name;
  at::Tensor param;
  std::vector<std::int64_t> strides;  ///< of its gradient; alike on all ranks
  std::size_t owner = 0;              ///< no bucket mixes owners
};

/// Gradients of one dtype that are reduced together. They lie side by side in
/// the arena, followed by a flag for each: 1 if this rank has that gradient,
/// else 0. The flags are reduced with the gradients, which tells every rank
/// whether any had one.
struct Bucket {
  struct Member {
    std::size_t index;  ///< among the trainables
    Trainable trainable;
    at::Tensor view;           ///< what `.grad` becomes
    std::int64_t offset = 0;   ///< in elements of `data`
    std::int64_t version = 0;  ///< of `view` when it was collected
    std::size_t sample = 0;    ///< a hash of some of its values then
    bool present = false;      ///< whether there was a gradient then
  };

  std::vector<Member> members;
  SharedBlock block;
  at::Tensor data;   ///< the gradients and the flags
  at::Tensor flags;  ///< the flags alone
  at::Tensor one;    ///< the bytes of a set flag

  std::size_t owner() const { return members.front().trainable.owner; }

  /// Moves the `.grad` of member `m` into the bucket, or zeros if it has none.
  void collect(std::size_t m);

  /// Whether the `.grad` of member `m` is as collect() left it.
  bool is_untouched(std::size_t m) const;
};

/// Whether element `m` of `flags` is set in any of the given copies.
bool is_set(const at::Tensor& flags, std::size_t m,
            std::span<const std::ptrdiff_t> copies);

/// Sorts the trainables into buckets of about `cap_bytes`, in one new block.
/// Gradients tend to arrive last parameter first, and so do the buckets.
std::vector<Bucket> make_buckets(const Group& group,
                                 std::span<const Trainable> trainables,
                                 std::int64_t cap_bytes);

}  // namespace costep::detail
