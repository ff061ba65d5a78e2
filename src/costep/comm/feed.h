#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "costep/comm/call.h"

namespace costep::detail {

/// The operands of one all-reduce, which may become ready one after another.
///
/// A back end calls `await` for each item in order, and does not touch the item
/// before that returns. Then it calls `finish` for each in order, as soon as
/// the item holds its result. Both run on the thread of the call.
struct Feed {
  struct Item {
    Piece data;
    c10::ScalarType dtype;
  };

  std::vector<Item> items;
  std::function<void(Call&, std::size_t)> await = [](Call&, std::size_t) {};
  std::function<void(std::size_t)> finish = [](std::size_t) {};

  /// The same feed in *chunks*: items that are short enough for the stages of a
  /// reduction among `hosts` to overlap. This one must outlive it.
  Feed in_chunks(int hosts) const;

  /// A chunk is divided among the hosts, and a message should not be tiny.
  static std::int64_t longest_chunk(int hosts) {
    return std::max(8, hosts) * (std::int64_t{64} << 10);
  }
};

}  // namespace costep::detail
