#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "costep/comm/call.h"

namespace costep::detail {

/// What a rank tells all others about a call. Encoded notices can be joined in
/// any order.
struct Notice {
  /// The most data that a notice carries.
  static constexpr std::int64_t kMostData = 1024;

  struct Head {
    Signature signature;
    std::int32_t rank = 0;
    bool foreseen = false;  ///< the call is the one that the Forecast expects
    bool carries = false;   ///< `data` is all of this rank's input
  };

  Head head;
  Sizes sizes;
  std::string_view data;

  /// The longest encoding in a group of that size.
  static std::int64_t capacity(int group_size);

  /// The encoding, with `inputs` one after another as the data.
  static std::string encode(const Head& head, const Sizes& sizes,
                            Pieces inputs);

  /// The notices in `bytes`, ordered by rank. Their data stays in `bytes`.
  static std::vector<Notice> decode(std::string_view bytes);
};

}  // namespace costep::detail
