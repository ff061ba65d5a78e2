#include "costep/comm/feed.h"

namespace costep::detail {

Feed Feed::in_chunks(int hosts) const {
  const std::int64_t longest = longest_chunk(hosts);
  Feed chunks;
  std::vector<std::size_t> origins;
  for (const Item& item : items) {
    const std::int64_t count =
        std::max<std::int64_t>((item.data.bytes + longest - 1) / longest, 1);
    for (const Piece& chunk : cut_into_lines(item.data, count)) {
      chunks.items.push_back({chunk, item.dtype});
      origins.push_back(&item - items.data());
    }
  }
  chunks.await = [this, origins](Call& call, std::size_t i) {
    if (i == 0 || origins[i - 1] != origins[i]) {
      await(call, origins[i]);
    }
  };
  chunks.finish = [this, origins](std::size_t i) {
    if (i + 1 == origins.size() || origins[i + 1] != origins[i]) {
      finish(origins[i]);
    }
  };
  return chunks;
}

}  // namespace costep::detail
