#include "costep/parallel/sharding/publisher.h"

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include <cstring>

#include "costep/kernels/copy.h"
#include "costep/optim/inspect.h"
#include "costep/parallel/broadcast.h"

namespace costep::detail {
namespace {

constexpr std::int64_t kSlotBytes = 256 << 10;

/// Weights of this size have left the cache by the next forward pass.
constexpr std::size_t kUncachedBytes = 16 << 20;

/// Walks through one rank's runs, a slot at a time.
struct Cursor {
  std::size_t shard = 0;
  std::int64_t done = 0;  ///< bytes of that shard's run

  /// Calls `copy(weights, offset in the slot, bytes)` for each part. Returns
  /// whether any is left.
  bool advance(std::span<Shard* const> shards, int rank, const auto& copy) {
    for (std::int64_t used = 0; shard < shards.size() && used < kSlotBytes;) {
      const Shard& at = *shards[shard];
      const std::int64_t item = at.weights.element_size();
      const std::int64_t left = at.elements_of(rank) * item - done;
      const std::int64_t bytes = std::min(left, kSlotBytes - used);
      if (bytes > 0) {
        copy(kernels::displace(address_of(at.weights),
                               at.bounds[rank] * item + done),
             used, bytes);
      }
      used += bytes;
      done = bytes == left ? 0 : done + bytes;
      shard += bytes == left ? 1 : 0;
    }
    return shard < shards.size();
  }
};

/// One call, for shards of one device. Each rank's runs travel as one tensor.
void all_gather(const Group& channel, std::span<Shard* const> shards) {
  const auto bytes = shards.front()->weights.options().dtype(at::kByte);
  std::vector<at::Tensor> rows;
  std::vector<at::Tensor> targets;
  std::vector<at::Tensor> sources;
  for (int rank = 0; rank < channel.size(); ++rank) {
    std::vector<at::Tensor> runs;
    std::vector<std::int64_t> lengths;
    for (const Shard* shard : shards) {
      if (shard->elements_of(rank) > 0) {
        runs.push_back(shard->run_of(shard->weights, rank).view(at::kByte));
        lengths.push_back(runs.back().numel());
      }
    }
    if (runs.size() <= 1 || rank == channel.rank()) {
      rows.push_back(runs.empty()       ? at::empty({0}, bytes)
                     : runs.size() == 1 ? runs.front()
                                        : at::cat(runs));
      continue;
    }
    rows.push_back(
        at::empty({std::reduce(lengths.begin(), lengths.end())}, bytes));
    std::ranges::copy(runs, std::back_inserter(targets));
    std::ranges::copy(rows.back().split_with_sizes(lengths),
                      std::back_inserter(sources));
  }
  channel.all_gather(rows, rows[channel.rank()]);
  if (!targets.empty()) {
    at::_foreach_copy_(targets, sources);  // on a GPU, in a few kernels
  }
}

}  // namespace

void Publisher::publish(std::span<Shard* const> shards) {
  const auto on_cpu = [](const Shard* each) { return each->weights.is_cpu(); };
  if (channel_.shares_memory() && std::ranges::all_of(shards, on_cpu)) {
    through_shared_memory(shards);
    return;
  }
  const auto bytes_of = [](const Shard* each) {
    return static_cast<std::int64_t>(each->weights.nbytes());
  };
  while (!shards.empty()) {
    std::size_t count = 1;
    for (std::int64_t bytes = bytes_of(shards[0]);
         count < shards.size() &&
         shards[count]->weights.device() == shards[0]->weights.device() &&
         (bytes += bytes_of(shards[count])) <= kBatchBytes;) {
      ++count;
    }
    all_gather(channel_, shards.first(count));
    shards = shards.subspan(count);
  }
}

void Publisher::through_shared_memory(std::span<Shard* const> shards) {
  if (slots_.data() == nullptr) {
    slots_ = channel_.allocate(2 * kSlotBytes);
  }
  const int own = channel_.rank();
  std::vector<Cursor> cursors(channel_.size());
  std::size_t total = 0;
  for (const Shard* shard : shards) {
    total += shard->weights.nbytes();
  }
  const auto copy_out = [&](void* to, const void* from, std::size_t bytes) {
    if (total >= kUncachedBytes) {
      kernels::copy_past_cache(to, from, bytes);
    } else {
      std::memcpy(to, from, bytes);
    }
  };
  for (bool more = true; more;) {
    std::byte* slot = slots_.data() + rounds_++ % 2 * kSlotBytes;
    more = cursors[own].advance(
        shards, own, [&](void* weights, std::int64_t at, std::int64_t bytes) {
          std::memcpy(slot + at, weights, bytes);
        });
    channel_.barrier();
    for (int step = 1; step < channel_.size(); ++step) {
      const int peer = (own + step) % channel_.size();
      const std::byte* theirs = kernels::displace(slot, slots_.copies()[peer]);
      more |= cursors[peer].advance(
          shards, peer,
          [&](void* weights, std::int64_t at, std::int64_t bytes) {
            copy_out(weights, theirs + at, bytes);
          });
    }
  }
}

}  // namespace costep::detail
