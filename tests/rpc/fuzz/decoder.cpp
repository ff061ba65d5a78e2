// A libFuzzer target for the decoder. An input is a sequence of frames from one
// sender, each after a two-byte length. See docs/reference/rpc-protocol.md.

#include <cstdlib>
#include <memory>

#include "costep/rpc/wire/assembler.h"

namespace {

using namespace costep::rpc::detail::wire;

// Larger arrays are discarded, as when the receiver is out of memory.
constexpr uint64_t kLargestAllocation = 1 << 16;

void expect_true(bool condition) {
  if (!condition) {
    std::abort();
  }
}

// An accepted head survives a round trip, and its strides stay in bounds.
void check_accepted(const Head& head) {
  std::string bytes;
  put_head(bytes, head);
  Reader again(bytes);
  expect_true(get_head(again) == head && again.rest().empty());
  for (const Array& array : head.arrays) {
    if (array.bytes() > 0) {
      uint64_t last = 0;
      for (size_t i = 0; i < array.sizes.size(); ++i) {
        last += (array.sizes[i] - 1) * array.strides[i];
      }
      expect_true((last + 1) * array.item_bytes == array.bytes());
    }
  }
}

class Receiver {
 public:
  void receive(Reader frame) {
    const FrameType type = get_prefix(frame).type;
    if (type == FrameType::kHead) {
      allocate(assembler_.start(frame));
    }
    if (type <= FrameType::kMore && assembler_.fill(frame.rest())) {
      expect_true(assembler_.body().size() == assembler_.head().body_bytes);
    }
  }

 private:
  void allocate(const Head& head) {
    check_accepted(head);
    arrays_.clear();
    for (const Array& array : head.arrays) {
      if (array.block == 0) {
        const uint64_t bytes = array.bytes();
        arrays_.emplace_back(bytes <= kLargestAllocation ? new char[bytes]
                                                         : nullptr);
        assembler_.expect(arrays_.back().get(), bytes);
      }
    }
  }

  Assembler assembler_;
  std::vector<std::unique_ptr<char[]>> arrays_;
};

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  Receiver receiver;
  Reader input({reinterpret_cast<const char*>(data), size});
  while (input.rest().size() >= 2) {
    const size_t length = input.get<uint16_t>();
    // A copy of the exact size, so that the sanitizer sees any overrun.
    const auto bytes = input.take(std::min(length, input.rest().size()));
    const std::vector<char> frame(bytes.begin(), bytes.end());
    try {
      receiver.receive(Reader({frame.data(), frame.size()}));
    } catch (const Malformed&) {  // NOLINT(bugprone-empty-catch): a refusal
    }
  }
  return 0;
}
