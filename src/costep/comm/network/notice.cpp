#include "costep/comm/network/notice.h"

#include <algorithm>
#include <cstring>

namespace costep::detail {
namespace {

/// The sizes follow it, and then the data.
struct NoticeFrame {
  Notice::Head head;
  std::size_t size_count = 0;
  std::size_t data_bytes = 0;
};

/// Data starts at a multiple of this, so that it can be reduced where it lies.
constexpr std::size_t kNoticeAlignment = 16;

std::size_t aligned(std::size_t bytes) {
  return (bytes + kNoticeAlignment - 1) / kNoticeAlignment * kNoticeAlignment;
}

std::size_t data_offset(std::size_t size_count) {
  return aligned(sizeof(NoticeFrame) + size_count * sizeof(std::int64_t));
}

}  // namespace

std::int64_t Notice::capacity(int group_size) {
  return static_cast<std::int64_t>(data_offset(std::size_t{2} * group_size)) +
         kMostData;
}

std::string Notice::encode(const Head& head, const Sizes& sizes,
                           Pieces inputs) {
  const NoticeFrame frame{head, sizes.size(),
                          static_cast<std::size_t>(total_bytes(inputs))};
  std::string bytes(reinterpret_cast<const char*>(&frame), sizeof frame);
  bytes.append(reinterpret_cast<const char*>(sizes.data()),
               sizes.size_in_bytes());
  bytes.resize(data_offset(sizes.size()));
  for (const Piece& input : inputs) {
    bytes += std::string_view(reinterpret_cast<const char*>(input.data),
                              input.bytes);
  }
  bytes.resize(aligned(bytes.size()));
  return bytes;
}

std::vector<Notice> Notice::decode(std::string_view bytes) {
  std::vector<Notice> notices;
  while (!bytes.empty()) {
    NoticeFrame frame;
    std::memcpy(&frame, bytes.data(), sizeof frame);
    const std::size_t offset = data_offset(frame.size_count);
    Notice notice{frame.head, Sizes(frame.size_count),
                  bytes.substr(offset, frame.data_bytes)};
    std::memcpy(notice.sizes.data(), bytes.data() + sizeof frame,
                notice.sizes.size_in_bytes());
    notices.push_back(std::move(notice));
    bytes = bytes.substr(offset + aligned(frame.data_bytes));
  }
  std::ranges::sort(notices, {},
                    [](const Notice& notice) { return notice.head.rank; });
  return notices;
}

}  // namespace costep::detail
