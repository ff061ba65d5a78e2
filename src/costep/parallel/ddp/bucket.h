#pragma once

#include <string>
#include <vector>

#include "costep/comm/group.h"

namespace costep::detail {

/// Tensors in the arena start on cache lines, and shards end on them.
inline constexpr std::int64_t kLineBytes = 64;

/// `bytes`, rounded up to whole cache lines.
inline std::int64_t padded(std::size_t bytes) {
  return (static_cast<std::int64_t>(bytes) + kLineBytes - 1) / kLineBytes *
         kLineBytes;
}

/// The memory of `tensor` under a Storage of its own, for handing to the user.
/// Sharing a tensor with another process moves its Storage, which must not take
/// ours out of the arena. On a GPU it is an alias, which the allocator knows.
at::Tensor lend(const at::Tensor& tensor);

/// A parameter whose gradient is reduced.
struct Trainable {
  std::string name;
  at::Tensor param;
  std::vector<std::int64_t> sizes;
  std::vector<std::int64_t> strides;  ///< of its gradient; alike on all ranks
  at::ScalarType dtype;               ///< of its gradient
  std::int64_t sparse_dim = 0;        ///< of its gradient, if that is sparse
  std::size_t owner = 0;  ///< its Destination, or 0; no bucket mixes owners
};

/// Refuses a tensor that cannot be reduced. Its gaps are closed in `strides`.
Trainable trainable_of(std::string name, const at::Tensor& param);

/// The name, dtype and layout, which the ranks must agree on.
std::string describe(const Trainable& trainable);

/// Gradients of one dtype that are reduced together. They lie side by side in
/// the arena or on a GPU, followed by a flag for each: 1 if this rank has that
/// gradient, else 0. The flags are reduced with the gradients, which tells
/// every rank whether any had one.
///
/// A gradient that is not copied has a bucket to itself, whose `data` is only
/// its flag.
struct Bucket {
  enum class Kind : std::uint8_t {
    kCopied,
    kSparse,
    kInPlace,  ///< reduced where it lies, once backward no longer looks at it
  };

  struct Member {
    std::size_t index;  ///< among the trainables
    Trainable trainable;
    std::int64_t offset = 0;  ///< in elements of `data`
    at::Tensor view;          ///< its place in `data`
    at::Tensor loan;          ///< the same place, if `.grad` is to lie there
    bool present = false;     ///< whether collect() found a gradient
  };

  std::size_t index = 0;
  bool is_last = false;
  Kind kind = Kind::kCopied;
  std::vector<Member> members;
  SharedBlock block;
  at::Tensor data;   ///< the gradients and the flags
  at::Tensor flags;  ///< the flags alone, and in the last bucket a Stamp
  at::Tensor one;    ///< the bytes of a set flag
  at::Tensor alone;  ///< unless copied, from collect() to deliver()

  std::size_t owner() const { return members.front().trainable.owner; }

  /// The gradients alone.
  at::Tensor gradients() const {
    return kind == Kind::kCopied ? data.slice(0, 0, -flags.numel()) : alone;
  }

  /// Copies the `.grad` of member `m` into the bucket, or zeros if it has none.
  void collect(std::size_t m);

  /// Readies the bucket for a reduction whose result nobody will use.
  void collect_nothing();

  /// Call between collect() and the reduction. A GPU gets its flags here, all
  /// in one kernel.
  void post_flags() const;

  /// Whether the flag of member `m` is set in `reduced`. Only a rank that lacks
  /// that gradient has to wait for a GPU to tell.
  bool any_rank_has(std::size_t m, const at::Tensor& reduced) const;

  /// Makes the bucket's contents the `.grad` of each member whose flag is set.
  void deliver();
};

}  // namespace costep::detail
