#include "costep/rpc/wire/assembler.h"

#include <algorithm>
#include <utility>

namespace costep::rpc::detail::wire {

const Head& Assembler::start(Reader& frame) {
  open_ = false;
  head_ = get_head(frame);
  body_.clear();
  gaps_.clear();
  next_gap_ = 0;
  open_ = true;
  return head_;
}

void Assembler::expect(char* destination, uint64_t bytes) {
  if (bytes > 0) {
    gaps_.push_back({destination, bytes});
  }
}

bool Assembler::fill(std::string_view bytes) {
  require(std::exchange(open_, false), "a frame continues no packet");
  const auto take = [&](uint64_t wanted) {
    const std::string_view taken = bytes.substr(0, wanted);
    bytes.remove_prefix(taken.size());
    return taken;
  };
  // The body grows as it arrives, so a declared size alone allocates nothing.
  body_.append(take(head_.body_bytes - body_.size()));
  while (!bytes.empty()) {
    require(next_gap_ < gaps_.size(), "a packet is longer than it declares");
    Gap& gap = gaps_[next_gap_];
    const std::string_view piece = take(gap.bytes);
    if (gap.destination != nullptr) {
      gap.destination = std::ranges::copy(piece, gap.destination).out;
    }
    gap.bytes -= piece.size();
    next_gap_ += gap.bytes == 0 ? 1 : 0;
  }
  if (body_.size() < head_.body_bytes || next_gap_ < gaps_.size()) {
    open_ = true;
    return false;
  }
  check_body(body_);
  return true;
}

}  // namespace costep::rpc::detail::wire
