#include "costep/rpc/transport/frames.h"
#include "tests/rpc/support.h"

namespace costep::rpc::test {
namespace {

using wire::Malformed;

wire::Head sample_head() {
  return {.header = {wire::Kind::kReply, true, 3, 4, 5, 6, 7, 8},
          .body_bytes = 0,
          .arrays = {{6, 4, 0, 0, {2, 3}, {1, 2}}},
          .references = {{1, 2, 3}}};
}

wire::Head through_the_wire(const wire::Head& head) {
  std::string bytes;
  wire::put_head(bytes, head);
  wire::Reader in(bytes);
  return wire::get_head(in);
}

TEST(Wire, AHeadSurvivesAndEveryTruncationIsRefused) {
  EXPECT_EQ(through_the_wire(sample_head()), sample_head());
  std::string bytes;
  wire::put_head(bytes, sample_head());
  for (size_t size = 0; size < bytes.size(); ++size) {
    wire::Reader in(std::string_view(bytes).substr(0, size));
    EXPECT_THROW(wire::get_head(in), Malformed) << size;
  }
}

TEST(Wire, HeadsOverALimitAreRefused) {
  const auto with_shape = [](const std::vector<int64_t>& sizes,
                             const std::vector<int64_t>& strides) {
    return [=] {
      wire::Head head = sample_head();
      head.arrays[0].sizes = sizes;
      head.arrays[0].strides = strides;
      through_the_wire(head);
    };
  };
  const int64_t huge = int64_t{1} << 32;
  const std::vector<int64_t> ones(65, 1);
  EXPECT_THAT(with_shape({huge * 8}, {1}), fails_with<Malformed>("64 GiB"));
  EXPECT_THAT(with_shape({huge, huge}, {huge, 1}),
              fails_with<Malformed>("64 GiB"));
  EXPECT_THAT(with_shape({-1}, {1}), fails_with<Malformed>("negative"));
  EXPECT_THAT(with_shape({2, 3}, {4, 1}), fails_with<Malformed>("not dense"));
  EXPECT_THAT(with_shape(ones, ones), fails_with<Malformed>("64 dimensions"));

  wire::Head head = sample_head();
  head.body_bytes = wire::kMaxPacketBytes;
  EXPECT_THAT([&] { through_the_wire(head); }, fails_with<Malformed>("64 GiB"));
}

TEST(Wire, AnotherVersionIsRefused) {
  std::string frame;
  wire::put_prefix(frame, {wire::FrameType::kHead, 0});
  frame[4] = wire::kVersion + 1;
  wire::Reader in(frame);
  EXPECT_THAT([&] { wire::get_prefix(in); }, fails_with<Malformed>("version"));
}

TEST(Wire, NestingIsLimited) {
  const auto nested = [](uint32_t depth) {
    detail::Message message;
    detail::Packer out(message);
    for (uint32_t i = 0; i < depth; ++i) {
      out.open(wire::Tag::kList, 1);
    }
    out.none();
    return message.body;
  };
  EXPECT_NO_THROW(wire::check_body(nested(wire::kMaxNesting)));
  EXPECT_THAT([&] { wire::check_body(nested(wire::kMaxNesting + 1)); },
              fails_with<Malformed>("nest"));
}

std::vector<std::string> frames_of(const Tensor& tensor) {
  detail::BufferPool buffers;
  return detail::encode({.tensors = {tensor}}, 0, nullptr, buffers);
}

std::optional<detail::Packet> feed(detail::Decoder& decoder,
                                   const std::vector<std::string>& frames) {
  detail::BufferPool buffers;
  std::optional<detail::Packet> packet;
  for (const std::string& frame : frames) {
    wire::Reader in(frame);
    const wire::FrameType type = wire::get_prefix(in).type;
    packet = decoder.feed(type, in, nullptr, buffers);
  }
  return packet;
}

TEST(Wire, OnlyAViewsBytesTravel) {
  const Tensor column = distinct({1000, 1000}).select(1, 7);
  const auto frames = frames_of(column);
  ASSERT_EQ(frames.size(), 1);
  EXPECT_LT(frames[0].size(), 4000 + 128);
  detail::Decoder decoder;
  EXPECT_TRUE(feed(decoder, frames)->tensors.at(0).equal(column));
}

TEST(Wire, TheDecoderRecoversFromABrokenPacket) {
  const Tensor tensor = distinct({300, 300});
  const auto frames = frames_of(tensor);
  ASSERT_GT(frames.size(), 2);
  detail::Decoder decoder;
  EXPECT_THAT([&] { feed(decoder, {frames[1]}); },
              fails_with<Malformed>("continues no packet"));
  auto overlong = frames;
  overlong.back() += "x";
  EXPECT_THAT([&] { feed(decoder, overlong); },
              fails_with<Malformed>("longer"));
  EXPECT_FALSE(feed(decoder, {frames[0]}));
  EXPECT_TRUE(feed(decoder, frames)->tensors.at(0).equal(tensor));
}

TEST(BufferPool, MemoryIsLentAgainOnlyOnceItsTensorIsDead) {
  constexpr size_t kBytes = 3 << 20;
  auto buffers = std::make_shared<detail::BufferPool>();
  c10::Storage first = buffers->storage(kBytes);
  const c10::Storage second = buffers->storage(kBytes);
  const void* address = first.data();
  EXPECT_NE(second.data(), address);
  std::memset(first.mutable_data(), 7, kBytes);
  first = {};
  const c10::Storage third = buffers->storage(kBytes - 5);
  EXPECT_EQ(third.data(), address);
  EXPECT_EQ(third.nbytes(), kBytes - 5);
  buffers->trim(detail::Clock::time_point::max());
  buffers.reset();
  EXPECT_EQ(static_cast<const char*>(third.data())[kBytes - 6], 7);
}

TEST(BufferPool, KeepNothingOnceClosed) {
  auto buffers = std::make_shared<detail::BufferPool>();
  c10::Storage early = buffers->storage(3 << 20);
  c10::Storage late = buffers->storage(3 << 20);
  early = {};
  EXPECT_EQ(buffers->bytes(), 3 << 20);
  buffers->close();
  late = {};
  EXPECT_EQ(buffers->bytes(), 0);
}

TEST(Wire, RecycledFramesCarryNothingOver) {
  detail::BufferPool buffers;
  detail::Decoder decoder;
  for (const int64_t length : {100'000, 70'001, 130'000}) {
    const Tensor tensor = distinct({length}) + length;
    auto frames = detail::encode({.tensors = {tensor}}, 0, nullptr, buffers);
    EXPECT_TRUE(feed(decoder, frames)->tensors.at(0).equal(tensor));
    for (std::string& frame : frames) {
      buffers.recycle(std::move(frame));
    }
  }
}

TEST(Wire, ATensorThatCannotBeMadeFailsOnlyItsPacket) {
  for (const wire::Array& array : {wire::Array{.dtype = 200, .item_bytes = 4},
                                   wire::Array{.dtype = 7, .item_bytes = 4}}) {
    std::string frame;
    wire::put_prefix(frame, {wire::FrameType::kHead, 0});
    wire::put_head(frame, {.arrays = {array}});
    detail::Decoder decoder;
    EXPECT_THAT(feed(decoder, {frame + "1234"})->fault, HasSubstr("dtype"));
  }
}

}  // namespace
}  // namespace costep::rpc::test
