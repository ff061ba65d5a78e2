#pragma once

#include <cstdint>
#include <deque>

#include "costep/comm/call.h"

namespace costep::detail {

/// Expects a group's next call to continue the longest repetition in its past
/// calls, so that the third step of a training loop is foreseen whole.
///
/// It depends only on calls that the ranks have agreed on. Every rank therefore
/// expects its own part of one and the same past call.
class Forecast {
 public:
  bool expects(const Signature& signature, const Sizes& sizes) const {
    return period_ > 0 && back(period_).signature == signature &&
           back(period_).sizes == sizes;
  }

  /// Adds a call. `digest` is the same on all ranks, and stands for the whole
  /// call; the others are this rank's part.
  void record(std::uint64_t digest, const Signature& signature,
              const Sizes& sizes) {
    const bool foreseen = period_ > 0 && back(period_).digest == digest;
    if (past_.size() == kRemembered) {
      past_.pop_front();
    }
    past_.push_back({digest, signature, sizes});
    if (!foreseen) {
      find_period();
    }
  }

 private:
  static constexpr std::size_t kRemembered = 4096;

  struct Past {
    std::uint64_t digest;
    Signature signature;
    Sizes sizes;
  };

  /// The last call is back(1).
  const Past& back(std::size_t age) const { return past_[past_.size() - age]; }

  /// Of equally long repetitions the oldest wins, as the most calls follow it.
  /// After a call that is wholly new, the period stays.
  void find_period() {
    std::size_t longest = 1;
    for (std::size_t period = 1; period + longest <= past_.size(); ++period) {
      std::size_t length = 0;
      while (period + length < past_.size() &&
             back(length + 1).digest == back(period + length + 1).digest) {
        ++length;
      }
      if (length >= longest) {
        longest = length;
        period_ = period;
      }
    }
  }

  std::deque<Past> past_;
  std::size_t period_ = 0;  ///< the age of the call that is expected again
};

}  // namespace costep::detail
