#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "costep/rules/rule.h"

namespace costep::kernels {

/// How parameters, gradients and state are stored. The master formats keep the
/// state and a copy of the parameter in float32.
enum class Format : std::uint8_t {
  kFloat,
  kDouble,
  kBFloat16,
  kHalf,
  kBFloat16Master,
  kHalfMaster
};

constexpr std::int64_t param_bytes(Format format) {
  if (format == Format::kFloat) {
    return 4;
  }
  return format == Format::kDouble ? 8 : 2;
}

constexpr std::int64_t state_bytes(Format format) {
  return format >= Format::kBFloat16Master ? 4 : param_bytes(format);
}

/// The addresses of the copies of a buffer.
using Copies = std::span<const std::ptrdiff_t>;

/// `pointer` moved by `bytes`, possibly into another mapping.
template <class T>
T* displace(T* pointer, std::ptrdiff_t bytes) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<T*>(reinterpret_cast<std::intptr_t>(pointer) + bytes);
}

/// A run of consecutive elements to update.
struct Span {
  std::int64_t size = 0;
  void* param = nullptr;
  const void* grad = nullptr;
  std::array<void*, kMaxSlots> slots{};  ///< null where unused
  float* master = nullptr;
  Progress progress;

  /// For stochastic rounding: where the span starts in its tensor, and a number
  /// that depends on the parameter and the step.
  std::uint32_t position = 0;
  std::uint32_t key = 0;

  /// Elements [begin, end) of this span.
  Span slice(Format format, std::int64_t begin, std::int64_t end) const {
    Span part = *this;
    part.size = end - begin;
    part.position += static_cast<std::uint32_t>(begin);
    part.param = displace(param, begin * param_bytes(format));
    part.grad = displace(grad, begin * param_bytes(format));
    for (void*& slot : part.slots) {
      slot = slot != nullptr ? displace(slot, begin * state_bytes(format))
                             : nullptr;
    }
    part.master = master != nullptr ? master + begin : nullptr;
    return part;
  }
};

}  // namespace costep::kernels
