#pragma once

// Questions that a step asks of every tensor. With many small parameters they
// cost as much as the update, so these avoid ATen's calls and virtual methods.

#include <ATen/core/Tensor.h>

#include "costep/error.h"

namespace costep::detail {

inline constexpr c10::DispatchKeySet kHarmlessKeys =
    c10::autograd_dispatch_keyset_with_ADInplaceOrView |
    c10::autocast_dispatch_keyset;

/// Whether the values of `tensor` are the bytes at its address in CPU memory.
inline bool is_plain(const at::Tensor& tensor) {
  return tensor.key_set() - kHarmlessKeys ==
         c10::DispatchKeySet(c10::DispatchKey::CPU);
}

/// The same for a GPU's memory.
inline bool is_plain_on_gpu(const at::Tensor& tensor) {
  const c10::DispatchKeySet keys = tensor.key_set() - kHarmlessKeys;
  return keys == c10::DispatchKeySet(c10::DispatchKey::CUDA) ||
         keys == c10::DispatchKeySet(c10::DispatchKey::PrivateUse1);
}

/// The same for any device whose tensors are memory that views can share.
inline bool has_memory(const at::Tensor& tensor) {
  const c10::DispatchKeySet keys = tensor.key_set() - kHarmlessKeys;
  return is_plain(tensor) || is_plain_on_gpu(tensor) ||
         keys == c10::DispatchKeySet(c10::DispatchKey::XPU) ||
         keys == c10::DispatchKeySet(c10::DispatchKey::MPS);
}

/// Whether a gradient is a wrapper's seal, which has a shape but no memory.
inline bool is_seal(const at::Tensor& grad) {
  c10::StorageImpl* storage =
      grad.has_storage() ? grad.storage().unsafeGetStorageImpl() : nullptr;
  return storage != nullptr && storage->allocator() == nullptr &&
         !storage->_mutable_data_ptr_no_checks();
}

inline bool same_sizes(const at::Tensor& a, const at::Tensor& b) {
  const at::IntArrayRef ours = a.sizes();
  const at::IntArrayRef theirs = b.sizes();
  bool same = ours.size() == theirs.size();
  for (std::size_t dim = 0; same && dim < ours.size(); ++dim) {
    same = ours[dim] == theirs[dim];
  }
  return same;
}

/// The number of elements as the kernels count them: two for a complex one.
inline std::int64_t real_numel(const at::Tensor& tensor) {
  return tensor.numel() * (tensor.is_complex() ? 2 : 1);
}

/// The first element of a plain tensor, for writing.
inline void* address_of(const at::Tensor& tensor) {
  auto* start = static_cast<std::byte*>(
      tensor.unsafeGetTensorImpl()->unsafe_storage().mutable_data());
  if (start != nullptr) {
    return start + tensor.storage_offset() * tensor.itemsize();
  }
  if (tensor.numel() != 0) {
    refuse("the memory of a tensor of shape ", tensor.sizes(),
           " has been freed");
  }
  return nullptr;
}

/// The value of a plain float32 tensor of one element.
inline float& number_in(const at::Tensor& tensor) {
  return *static_cast<float*>(address_of(tensor));
}

}  // namespace costep::detail
