#pragma once

#include <string>
#include <vector>

#include "costep/rpc/wire/format.h"

namespace costep::rpc::detail::wire {

/// Rebuilds one sender's packets from their frames. After it throws Malformed
/// it waits for the next head.
class Assembler {
 public:
  /// Reads the head of a first frame, and leaves `frame` after it. Memory for
  /// the arrays is the caller's to find, once this has accepted them.
  const Head& start(Reader& frame);

  /// Says where the next array that travels in frames goes. A null
  /// `destination` discards its bytes.
  void expect(char* destination, uint64_t bytes);

  /// Takes the rest of a frame. True if that completes the packet.
  bool fill(std::string_view bytes);

  /// The parts of a complete packet, which the caller may move out.
  Head& head() { return head_; }
  std::string& body() { return body_; }

 private:
  struct Gap {
    char* destination;
    uint64_t bytes;
  };

  bool open_ = false;
  Head head_;
  std::string body_;
  std::vector<Gap> gaps_;
  size_t next_gap_ = 0;
};

}  // namespace costep::rpc::detail::wire
