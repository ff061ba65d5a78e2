#include "costep/base/digest.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace costep::detail {

std::uint64_t digest_of(const at::Tensor& tensor, std::uint64_t seed) {
  if (!tensor.defined()) {
    return XXH3_64bits_withSeed(nullptr, 0, seed);
  }
  at::Tensor plain = tensor;
  if (!plain.is_cpu() || plain.is_conj() || plain.is_neg()) {
    plain = tensor.detach().resolve_conj().resolve_neg().cpu();
  }
  if (!plain.is_non_overlapping_and_dense()) {
    plain = plain.contiguous();
  }
  return XXH3_64bits_withSeed(plain.const_data_ptr(), plain.nbytes(),
                              seed + 1 + static_cast<int>(plain.scalar_type()));
}

std::uint64_t digest_of_bytes(const void* data, std::size_t bytes) {
  return XXH3_64bits(data, bytes);
}

}  // namespace costep::detail
