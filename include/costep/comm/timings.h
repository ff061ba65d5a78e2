#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace costep {

/// Where one rank's time has gone, in seconds.
struct RankTimings {
  double compute = 0;      ///< outside costep's calls: also loading data
  double waiting = 0;      ///< held up by a rank that came later
  double wire = 0;         ///< held up although all ranks had come
  std::int64_t bytes = 0;  ///< as in Counters
};

/// The result of Group::timings().
///
/// In each collective, the rank that is held up for the shortest time has
/// waited for nobody. So that time counts as `wire` on all ranks, and the rest
/// as `waiting`, as does all time in messages. Communication that overlaps with
/// compute holds nobody up. Nor does NCCL's, which holds up only the GPU.
struct Timings {
  std::vector<RankTimings> ranks;

  /// The rank that has computed for longest.
  int slowest() const;

  /// A line for each rank, to print.
  std::string table() const;

  /// For a logger: "slowest_rank", and "rank0/compute" and so on.
  std::map<std::string, double> numbers() const;
};

}  // namespace costep
