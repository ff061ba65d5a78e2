#include "costep/parallel/ddp/buffers.h"

#include <ATen/MemoryOverlap.h>
#include <c10/util/hash.h>

#include <algorithm>

#include "costep/parallel/agreement.h"
#include "costep/parallel/broadcast.h"

namespace costep::detail {
namespace {

std::int64_t key_of(const TensorsByName::value_type& buffer) {
  const auto& [name, tensor] = buffer;
  return static_cast<std::int64_t>(
      c10::get_hash(name, tensor.scalar_type(), tensor.sizes()));
}

void keep_common(const Group& channel, TensorsByName& buffers) {
  std::vector<std::int64_t> own(buffers.size());
  std::ranges::transform(buffers, own.begin(), key_of);
  const auto common = common_keys(channel, std::move(own));
  std::erase_if(buffers, [&](const auto& buffer) {
    return !common.contains(key_of(buffer));
  });
  std::ranges::sort(buffers, {}, key_of);  // ranks may add them in any order
}

}  // namespace

std::uint32_t outline_of(const TensorsByName& buffers) {
  std::size_t hash = 0;
  for (const auto& buffer : buffers) {
    hash = c10::hash_combine(hash, key_of(buffer));
  }
  return hash ^ hash >> 32;
}

void broadcast_buffers(const Group& channel, TensorsByName buffers, int root,
                       bool same_outline) {
  if (!same_outline && !all_equal(channel, outline_of(buffers))) {
    keep_common(channel, buffers);
  }
  std::vector<at::Tensor> aliases;
  for (const auto& [name, buffer] : buffers) {
    if (at::has_internal_overlap(buffer) != at::MemOverlap::No &&
        std::ranges::count(buffer.strides(), 0) > 0) {
      buffer.set_data(buffer.detach().clone());  // as from expand()
    }
    // A retained graph may have saved running statistics, whose values it does
    // not use. The aliases keep autograd from objecting.
    aliases.push_back(buffer.is_inference() ? buffer : buffer.variable_data());
  }
  broadcast_all(channel, aliases, root);
}

}  // namespace costep::detail
