#include "costep/rpc/transport/frames.h"

#include <cstring>

#include "costep/rpc/error.h"

namespace costep::rpc::detail {
namespace {

// Small enough that the allocator reuses the buffers, and that encryption, the
// network and the receiver's copy overlap.
constexpr size_t kFrameBytes = 120 << 10;

class FrameWriter {
 public:
  FrameWriter(const wire::Head& head, int source, BufferPool& buffers)
      : source_(source), buffers_(buffers) {
    std::string first;
    first.reserve(256);
    start(wire::FrameType::kHead, std::move(first));
    wire::put_head(frames_.back(), head);
    wire::require(frames_.back().size() <= wire::kMaxFrameBytes - kFrameBytes,
                  "the shapes of a message's tensors take more than 16 MiB");
  }

  void write(std::string_view bytes) {
    while (!bytes.empty()) {
      if (frames_.back().size() >= kFrameBytes) {
        start(wire::FrameType::kMore, buffers_.frame(kFrameBytes));
      }
      const auto piece = bytes.substr(0, kFrameBytes - frames_.back().size());
      frames_.back().append(piece);
      bytes.remove_prefix(piece.size());
    }
  }

  std::vector<std::string> finish() { return std::move(frames_); }

 private:
  void start(wire::FrameType type, std::string frame) {
    frames_.push_back(std::move(frame));
    wire::put_prefix(frames_.back(), {type, source_});
  }

  uint32_t source_;
  BufferPool& buffers_;
  std::vector<std::string> frames_;
};

std::string_view bytes_of(const at::Tensor& dense) {
  return {static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()};
}

}  // namespace

std::vector<std::string> encode(const Packet& packet, int source,
                                BlockSource* blocks, BufferPool& buffers) try {
  std::vector<Part> parts = split(packet.tensors);
  if (!packet.places.empty()) {
    parts.push_back(part_for(packet.places));
  }
  wire::Head head{packet.header, packet.body.size(), {}, packet.references};
  for (const Part& part : parts) {
    head.arrays.push_back(describe(part));
  }
  wire::check_limits(head);
  wire::check_body(packet.body);

  std::vector<BlockSource::Lease> leases;
  for (size_t i = 0; blocks != nullptr && i < parts.size(); ++i) {
    const std::string_view bytes = bytes_of(parts[i].tensor);
    if (auto lease = blocks->lease(bytes.size()); lease.data) {
      std::memcpy(lease.data.get(), bytes.data(), bytes.size());
      head.arrays[i].block = lease.id;
      leases.push_back(std::move(lease));
    }
  }
  FrameWriter writer(head, source, buffers);
  writer.write(packet.body);
  for (size_t i = 0; i < parts.size(); ++i) {
    if (head.arrays[i].block == 0) {
      writer.write(bytes_of(parts[i].tensor));
    }
  }
  for (BlockSource::Lease& lease : leases) {
    std::ignore = lease.data.release();  // The block is the receiver's now.
  }
  return writer.finish();
} catch (const wire::Malformed& error) {
  refuse("cannot send: ", error.what());
}

// A failure here, such as a lack of memory, fails the one call. The bytes that
// follow are still consumed, so the connection stays usable.
void Decoder::allocate(const wire::Head& head, BlockSink* blocks,
                       BufferPool& buffers) {
  parts_.clear();
  fault_.clear();
  for (const wire::Array& array : head.arrays) {
    void* data = nullptr;
    try {
      wire::require(array.block == 0 || blocks != nullptr,
                    "shared memory from another host");
      c10::Storage storage = array.block == 0
                                 ? buffers.storage(array.bytes())
                                 : blocks->take(array.block, array.bytes());
      parts_.push_back({materialise(array, std::move(storage)), array.role});
      data = parts_.back().tensor.mutable_data_ptr();
    } catch (const std::exception&) {
      fault_ = describe(std::current_exception()).message;
    }
    if (array.block == 0) {
      assembler_.expect(static_cast<char*>(data), array.bytes());
    }
  }
}

std::optional<Packet> Decoder::feed(wire::FrameType type, wire::Reader frame,
                                    BlockSink* blocks, BufferPool& buffers) {
  if (type == wire::FrameType::kHead) {
    allocate(assembler_.start(frame), blocks, buffers);
  }
  if (!assembler_.fill(frame.rest())) {
    return std::nullopt;
  }
  Packet packet{.header = assembler_.head().header,
                .body = std::move(assembler_.body()),
                .references = std::move(assembler_.head().references),
                .fault = std::move(fault_)};
  std::vector<Part> parts = std::exchange(parts_, {});
  try {
    if (packet.fault.empty()) {
      packet.places = take_places(parts);
      packet.tensors = join(std::move(parts));
    }
  } catch (const std::exception&) {
    packet.fault = describe(std::current_exception()).message;
  }
  return packet;
}

}  // namespace costep::rpc::detail
