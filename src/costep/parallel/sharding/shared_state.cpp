#include "costep/parallel/sharding/shared_state.h"

#include <atomic>

namespace costep::detail {
namespace {

std::atomic<std::uint64_t>& count_at(std::byte* address) {
  return *reinterpret_cast<std::atomic<std::uint64_t>*>(address);
}

}  // namespace

void SharedState::begin_writing(const Group& channel) {
  if (counter_.data() == nullptr) {
    counter_ = channel.allocate(sizeof(writes_));
  }
  count_at(counter_.data()) = ++writes_;
}

void SharedState::end_writing(const Group& channel,
                              std::span<const Shard> shards,
                              OptimizerCore& core) {
  std::vector<std::pair<at::Tensor*, Home*>> moving;
  std::vector<std::pair<const at::Tensor*, Home*>> homeless;
  std::vector<std::int64_t> bytes(channel.size());  // by rank
  homes_.resize(shards.size());
  for (auto homes = homes_.begin(); const Shard& shard : shards) {
    ParamState& state = core.states[shard.index];
    auto& own = *homes++;
    for (int k = 0; const at::Tensor* run : state.per_element()) {
      if (Home& home = own[k++]; !run->defined()) {
        home = {};
      }
    }
    shard.for_each_tensor(state, [&](int k, at::Tensor& run,
                                     const Shard& form) {
      Home& home = own[k];
      if (run.is_same(home.run)) {
        return;
      }
      moving.emplace_back(&run, &home);
      state.renewed = true;
      if (!home.run.defined() || home.run.dtype() != run.dtype()) {
        homeless.emplace_back(&run, &home);
        home.offsets = bytes;
        for (int rank = 0; rank < channel.size(); ++rank) {
          bytes[rank] += padded(form.elements_of(rank) * run.element_size());
        }
      }
    });
  }
  if (!homeless.empty()) {
    const StateMode mode;
    const SharedBlock block = channel.allocate(std::ranges::max(bytes));
    for (const auto& [run, home] : homeless) {
      home->block = block;
      home->run = block.tensor(home->offsets[channel.rank()], run->sizes(),
                               run->scalar_type());
    }
  }
  for (const auto& [run, home] : moving) {
    *run = home->run.copy_(*run);
  }
  count_at(counter_.data()) = ++writes_;
}

void SharedState::read(std::span<const Shard> shards,
                       OptimizerCore& core) const {
  const StateMode mode;
  std::vector<ParamState> states = core.states;
  for (std::size_t s = 0; s < homes_.size(); ++s) {
    const Shard& shard = shards[s];
    ParamState& state = states[shard.index];
    state = state.with_own_counters();
    for (auto home = homes_[s].begin();
         at::Tensor* each : state.per_element()) {
      *each = (home++)->run;
    }
    shard.for_each_tensor(
        state, [&](int k, at::Tensor& whole, const Shard& form) {
          const auto& [block, offsets, run] = homes_[s][k];
          whole = form.empty(run.options());
          for (int rank = 0; rank < std::ssize(block.copies()); ++rank) {
            std::copy_n(kernels::displace(block.data(),
                                          offsets[rank] + block.copies()[rank]),
                        form.elements_of(rank) * run.element_size(),
                        static_cast<std::byte*>(whole.data_ptr()) +
                            form.bounds[rank] * run.element_size());
          }
        });
  }
  std::atomic_thread_fence(std::memory_order_acquire);
  for (const std::ptrdiff_t copy : counter_.copies()) {
    if (count_at(kernels::displace(counter_.data(), copy)) != writes_ ||
        writes_ % 2 != 0) {
      throw CommError(
          "the state of this fused optimizer is gone: a step has failed "
          "halfway, or this is a forked child whose parent has gone on "
          "training; for a child, take state_dict() before the fork");
    }
  }
  core.states = std::move(states);
}

}  // namespace costep::detail
