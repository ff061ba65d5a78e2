#pragma once

// How a tensor is stored where that is more than a plain conversion: in 8 bits,
// or rounded stochastically.
//
// In 8 bits a tensor is cut, in row-major order, into *blocks* of 256 elements.
// Each is stored as its *scale*, a float32 that no finite size in it exceeds,
// and then a *code* of one byte for each element. arithmetic.inc has the codes.

#include "costep/detail/kernels/span.h"

namespace costep::kernels {

inline constexpr int kBlock = 256;
inline constexpr int kScaleBytes = 4;

/// The bytes of so many elements in 8 bits, which start a block.
constexpr std::int64_t coded_bytes(std::int64_t elements) {
  return elements + (elements + kBlock - 1) / kBlock * kScaleBytes;
}

enum class Storage : std::uint8_t {
  kFloat,
  kBFloat16,
  kHalf,
  kSigned,   ///< 8 bits
  kSquares,  ///< 8 bits, for values that are not negative
};

/// How one tensor is stored and rounded.
struct Cell {
  Storage storage = Storage::kFloat;
  bool is_stochastic = false;

  constexpr bool is_coded() const { return storage >= Storage::kSigned; }

  constexpr std::int64_t bytes(std::int64_t elements) const {
    if (is_coded()) {
      return coded_bytes(elements);
    }
    return elements * (storage == Storage::kFloat ? 4 : 2);
  }
};

/// The cells of one update. Gradients are stored as their parameters are.
struct Coding {
  Cell param;
  std::array<Cell, kMaxSlots> slots;

  /// As Span::slice(). `begin` starts a block.
  Span slice(const Span& span, Format format, std::int64_t begin,
             std::int64_t end) const {
    Span part = span.slice(format, begin, end);
    for (int k = 0; k < kMaxSlots; ++k) {
      if (span.slots[k] != nullptr) {
        part.slots[k] = displace(span.slots[k], slots[k].bytes(begin));
      }
    }
    return part;
  }
};

/// A bijection in which each bit of the result depends on every bit of `x`.
constexpr std::uint32_t scramble(std::uint32_t x) {
  for (int round = 0; round < 3; ++round) {
    x = (x ^ (x >> 16)) * 0x2c1b3c6d + 1;
  }
  return x ^ (x >> 16);
}

/// The key of a slot, from that of its parameter.
constexpr std::uint32_t key_of_slot(std::uint32_t key, int slot) {
  return scramble(key + static_cast<std::uint32_t>(slot));
}

}  // namespace costep::kernels
