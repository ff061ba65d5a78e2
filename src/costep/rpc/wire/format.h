#pragma once

// The wire format. This folder includes nothing of LibTorch, so that the fuzzer
// builds in seconds.
//
// A *packet* is a head, a body and the bytes of its arrays, in that order. The
// *head* declares the size of all the rest, so a receiver checks every limit
// before it allocates. The *body* is a sequence of tagged values. A packet
// travels as one or more *frames*: the first holds the whole head, and each
// starts with a prefix that names the format's version and the sender.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "costep/detail/rpc/bytes.h"

namespace costep::rpc::detail::wire {

inline constexpr uint32_t kMagic = 0x43505263;  // "cRPC"
inline constexpr uint8_t kVersion = 1;

inline constexpr uint64_t kMaxFrameBytes = uint64_t{16} << 20;
inline constexpr uint64_t kMaxPacketBytes = uint64_t{64} << 30;
inline constexpr uint32_t kMaxArrays = 1 << 18;
inline constexpr uint32_t kMaxReferences = 1 << 18;
inline constexpr uint32_t kMaxDimensions = 64;
inline constexpr uint32_t kMaxNesting = 64;

enum class FrameType : uint8_t {
  kHead,       ///< Starts a packet.
  kMore,       ///< Continues the sender's packet.
  kHeartbeat,  ///< The sender is alive.
  kFarewell,   ///< The sender has left, for the reason that follows.
  kParting,    ///< Answers a farewell: all before it has arrived.
};

/// What starts every frame.
struct Prefix {
  FrameType type;
  uint32_t source;
};

/// What a packet is for. The class that handles a kind describes its protocol.
enum class Kind : uint8_t {
  // Calls
  kRequest,
  kReply,
  kFailure,
  kCredit,
  // References
  kClaim,
  kConfirm,
  kReceipt,
  kRelease,
  kSettled,
  // Contexts
  kCloseContext,
  kWatchContext,
  // Departure
  kTally,
  kFinished,
};

/// The fixed part of a head. A field that a kind does not use is zero.
struct Header {
  Kind kind = Kind::kRequest;
  bool grad_enabled = false;  ///< The caller's grad mode.
  uint8_t depth = 0;          ///< The calls around this one, modulo 256.
  uint64_t id = 0;            ///< The call, claim, context or round.
  uint64_t creates = 0;       ///< The reference that will hold the result.
  uint64_t credit = 0;        ///< Bytes of the flow window to give back.
  uint64_t context = 0;       ///< The autograd context.
  uint64_t first_send = 0;    ///< Numbers the tensors that carry gradients.

  bool operator==(const Header&) const = default;
};

/// A dense block of elements: a tensor, or one part of a sparse tensor.
struct Array {
  uint8_t dtype = 0;
  uint8_t item_bytes = 1;
  uint8_t role = 0;    ///< How the array becomes a tensor; opaque here.
  uint32_t block = 0;  ///< Its block of shared memory; 0 if it is in frames.
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;  ///< A permutation of contiguous strides.

  /// Throws Malformed if that is over the limit of a packet.
  uint64_t bytes() const;

  bool operator==(const Array&) const = default;
};

/// A remote reference in transit.
struct Reference {
  uint32_t owner = 0;
  uint64_t id = 0;
  uint64_t claim = 0;  ///< Names this copy; 0 if it needs no receipt.

  bool operator==(const Reference&) const = default;
};

/// Everything that a packet declares.
struct Head {
  Header header;
  uint64_t body_bytes = 0;
  std::vector<Array> arrays;
  std::vector<Reference> references;

  bool operator==(const Head&) const = default;
};

void put_prefix(std::string& out, Prefix prefix);
void put_head(std::string& out, const Head& head);

/// These throw Malformed.
Prefix get_prefix(Reader& in);
Head get_head(Reader& in);
void check_limits(const Head& head);
void check_body(std::string_view body);

}  // namespace costep::rpc::detail::wire
