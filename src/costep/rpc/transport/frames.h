#pragma once

// Packets to frames and back.

#include <optional>
#include <string>
#include <vector>

#include "costep/rpc/transport/arrays.h"
#include "costep/rpc/transport/blocks.h"
#include "costep/rpc/transport/buffer_pool.h"
#include "costep/rpc/transport/transport.h"
#include "costep/rpc/wire/assembler.h"

namespace costep::rpc::detail {

/// The frames of a packet from `source`. Large arrays go to `blocks`, if given,
/// and frames after the first come from `buffers`. Throws a UsageError if the
/// packet is over a limit.
std::vector<std::string> encode(const Packet& packet, int source,
                                BlockSource* blocks, BufferPool& buffers);

/// Turns one sender's frames into packets.
class Decoder {
 public:
  /// Takes what follows a frame's prefix, and returns the packet that it
  /// completes, if any. Throws wire::Malformed.
  std::optional<Packet> feed(wire::FrameType type, wire::Reader frame,
                             BlockSink* blocks, BufferPool& buffers);

 private:
  void allocate(const wire::Head& head, BlockSink* blocks, BufferPool& buffers);

  wire::Assembler assembler_;
  std::vector<Part> parts_;
  std::string fault_;
};

}  // namespace costep::rpc::detail
