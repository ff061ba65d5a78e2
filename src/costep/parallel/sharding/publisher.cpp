#include "costep/parallel/sharding/publisher.h"

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/empty.h>

#include <cstring>

#include "costep/base/streams.h"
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

}  // namespace

/// Each rank's runs travel as one row: in place if there is only one.
Publisher::Plan Publisher::plan_for(std::span<Shard* const> shards) {
  const StateMode mode;
  Plan plan;
  std::int64_t total = 0;
  for (const Shard* shard : shards) {
    plan.weights.push_back(shard->weights);
    total += shards.size() > 1 ? shard->weights.nbytes() : 0;
  }
  const auto bytes = shards.front()->weights.options().dtype(at::kByte);
  if (!room_.defined() || room_.numel() < total ||
      room_.device() != bytes.device()) {
    room_ = at::empty({total}, bytes);
  }
  std::int64_t end = 0;
  for (int rank = 0; rank < channel_.size(); ++rank) {
    const int side = rank == channel_.rank() ? 0 : 1;
    const std::int64_t start = end;
    for (const Shard* shard : shards) {
      const at::Tensor run =
          shard->run_of(shard->weights, rank).view(at::kByte);
      if (shards.size() == 1) {
        plan.rows.push_back(run);
      } else if (run.numel() > 0) {
        plan.runs[side].push_back(run);
        plan.places[side].push_back(room_.narrow(0, end, run.numel()));
        end += run.numel();
      }
    }
    if (shards.size() > 1) {
      plan.rows.push_back(room_.slice(0, start, end));
    }
  }
  return plan;
}

/// One call, for shards of one device.
void Publisher::all_gather(std::span<Shard* const> shards) {
  Plan& plan = plans_[shards.front()->index];
  if (!std::ranges::equal(plan.weights, shards, &at::Tensor::is_same, {},
                          &Shard::weights)) {
    plan = plan_for(shards);
  }
  const auto copy = [](at::TensorList to, at::TensorList from) {
    if (!to.empty()) {
      at::_foreach_copy_(to, from);  // on a GPU, in a few kernels
    }
  };
  if (const at::Tensor& row = plan.rows.front(); !row.is_cpu()) {
    // Its memory may have been allocated on another stream.
    record_use(row, current_stream(row.device()));
  }
  copy(plan.places[0], plan.runs[0]);
  channel_.all_gather(plan.rows, plan.rows[channel_.rank()]);
  copy(plan.runs[1], plan.places[1]);
  if (std::ranges::any_of(shards, &Shard::is_temporary)) {
    plan = {};  // which would keep a temporary copy alive
  }
}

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
    all_gather(shards.first(count));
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
