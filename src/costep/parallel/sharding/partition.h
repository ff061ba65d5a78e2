#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

namespace costep::detail {

/// Rank r owns the elements of a tensor from bounds[r] up to bounds[r + 1].
using Bounds = std::vector<std::int64_t>;

/// Decides who owns what. It remembers its earlier answers, and evens them out.
class Partition {
 public:
  explicit Partition(int ranks) : ranks_(ranks), costs_(ranks) {}

  /// Divides a tensor into runs of whole grains. The grains that are left over
  /// go to the ranks in turn, so even tiny tensors add up to equal shares.
  Bounds by_element(std::int64_t elements, std::int64_t grain) {
    const std::int64_t grains = (elements + grain - 1) / grain;
    Bounds bounds{0};
    for (int rank = 0; rank < ranks_; ++rank) {
      const bool extra = (rank + ranks_ - turn_) % ranks_ < grains % ranks_;
      const std::int64_t share = (grains / ranks_ + (extra ? 1 : 0)) * grain;
      bounds.push_back(std::min(bounds.back() + share, elements));
    }
    turn_ = (turn_ + grains) % ranks_;
    return bounds;
  }

  /// The bounds that give all elements to `owner`.
  Bounds all_to(int owner, std::int64_t elements) const {
    Bounds bounds(ranks_ + 1, elements);
    std::fill_n(bounds.begin(), owner + 1, 0);
    return bounds;
  }

  /// An owner for each whole tensor: the costliest first, to the emptiest rank.
  std::vector<int> by_tensor(std::span<const std::int64_t> costs) {
    std::vector<std::size_t> order(costs.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater{},
                             [&](std::size_t i) { return costs[i]; });
    std::vector<int> owners(costs.size());
    for (const std::size_t i : order) {
      const auto emptiest = std::ranges::min_element(costs_);
      *emptiest += costs[i];
      owners[i] = static_cast<int>(emptiest - costs_.begin());
    }
    return owners;
  }

 private:
  int ranks_;
  std::int64_t turn_ = 0;
  std::vector<std::int64_t> costs_;  // of each rank's whole tensors
};

}  // namespace costep::detail
