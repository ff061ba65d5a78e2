#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <vector>

namespace costep::benchmarks {

/// The median seconds a call of each contender, timed in turn after a round of
/// warming up, as in harness.py.
inline std::vector<double> alternate(
    const std::vector<std::function<void()>>& contenders, int rounds,
    int calls) {
  using Clock = std::chrono::steady_clock;
  std::vector<std::vector<double>> samples(contenders.size());
  for (int round = 0; round <= rounds; ++round) {
    for (std::size_t i = 0; i < contenders.size(); ++i) {
      const Clock::time_point start = Clock::now();
      for (int call = 0; call < calls; ++call) {
        contenders[i]();
      }
      if (round > 0) {
        samples[i].push_back(
            std::chrono::duration<double>(Clock::now() - start).count() /
            calls);
      }
    }
  }
  std::vector<double> medians;
  for (std::vector<double>& times : samples) {
    std::ranges::sort(times);
    medians.push_back(times[times.size() / 2]);
  }
  return medians;
}

}  // namespace costep::benchmarks
