#pragma once

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <string>
#include <string_view>

#include "costep/base/hex.h"

namespace costep::checkpoint::detail {

/// XXH64 with a seed of 0, over bytes that may come in any number of calls.
class Checksum {
 public:
  Checksum() { XXH64_reset(&state_, 0); }

  Checksum& add(std::string_view bytes);

  /// The result, as 16 hexadecimal digits.
  std::string hex() const;

 private:
  XXH64_state_t state_{};
};

using costep::detail::to_hex;

/// Refuses anything that to_hex() does not return.
std::string from_hex(std::string_view digits);

}  // namespace costep::checkpoint::detail
