#include "costep/parallel/ddp/buffers.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/hash.h>

#include <map>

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
  std::vector<std::int64_t> own(
      std::ranges::max(gather_numbers(channel, std::ssize(buffers))));
  std::ranges::transform(buffers, own.begin(), key_of);
  std::vector<std::int64_t> all(own.size() * channel.size());
  channel.all_gather_single(
      at::from_blob(all.data(), {std::ssize(all)}, at::kLong),
      at::from_blob(own.data(), {std::ssize(own)}, at::kLong));
  std::map<std::int64_t, int> holders;
  for (const std::int64_t key : all) {
    ++holders[key];
  }
  std::erase_if(buffers, [&](const auto& buffer) {
    return holders[key_of(buffer)] != channel.size();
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
