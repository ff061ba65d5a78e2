#pragma once

#include <cstdint>

namespace costep::checkpoint {

/// What becomes of a value that differs between the ranks, when its checkpoint
/// is loaded on another number of ranks. On the same number each gets its own.
enum class OnResize : std::uint8_t {
  kRefuse,  ///< the load is refused
  kMean,    ///< the mean of floating-point data, and rank 0's of anything else
  kFirst,   ///< rank 0's
  kKeep,    ///< it is not loaded, and stays as it is
};

}  // namespace costep::checkpoint
