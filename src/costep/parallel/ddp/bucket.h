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

/// The memory of `tensor` under a Storage of its own, for handing to the user.
/// Sharing a tensor with another process moves its Storage, which must not take
/// ours out of the arena. On a GPU it is an alias, which the allocator knows.
at::Tensor lend(const at::Tensor& tensor);

/// A hash of the first cache line of a tensor in the arena that is not all
/// zeros; 0 on a GPU. It shows writes through `.data()`, as by LibTorch's
/// clip_grad_norm_ and SGD, which bump no version.
std::size_t sample_of(const at::Tensor& tensor);

/// A parameter whose gradient is reduced.
struct Trainable {
  std::string name;
  at::Tensor param;
  std::vector<std::int64_t> strides;  ///< of its gradient; alike on all ranks
  std::int64_t sparse_dim = 0;        ///< of its gradient, if that is sparse
  std::size_t owner = 0;  ///< 0 unless it is fused; no bucket mixes owners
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
/// A sparse gradient has a bucket to itself, whose `data` is only its flag.
struct Bucket {
  struct Member {
    std::size_t index;  ///< among the trainables
    Trainable trainable;
    std::int64_t offset = 0;   ///< in elements of `data`
    at::Tensor view;           ///< its place in `data`
    at::Tensor loan;           ///< the same place, if `.grad` is to lie there
    bool present = false;      ///< whether collect() found a gradient
    std::int64_t version = 0;  ///< of a fused `loan` then
    std::size_t sample = 0;    ///< a hash of some values then, on the CPU
  };

  std::size_t index = 0;
  bool is_last = false;
  bool is_sparse = false;
  std::vector<Member> members;
  SharedBlock block;
  at::Tensor data;    ///< the gradients and the flags
  at::Tensor flags;   ///< the flags alone
  at::Tensor one;     ///< the bytes of a set flag
  at::Tensor sparse;  ///< the gradient, from collect() to deliver()

  std::size_t owner() const { return members.front().trainable.owner; }

  /// The gradients alone.
  at::Tensor gradients() const {
    return is_sparse ? sparse : data.slice(0, 0, -std::ssize(members));
  }

  /// Copies the `.grad` of member `m` into the bucket, or zeros if it has none.
  void collect(std::size_t m);

  /// Call between collect() and the reduction. A GPU gets its flags here, all
  /// in one kernel.
  void post_flags() const;

  /// Whether the flag of member `m` is set in any of the `copies` of `reduced`.
  /// Only a rank that lacks that gradient has to wait for a GPU to tell.
  bool any_rank_has(std::size_t m, const at::Tensor& reduced,
                    std::span<const std::ptrdiff_t> copies) const;

  /// Makes the bucket's contents the `.grad` of each member whose flag is set.
  void deliver();

  /// Whether the `.grad` of fused member `m` is as collect() left it.
  bool is_untouched(std::size_t m) const;
};

}  // namespace costep::detail
