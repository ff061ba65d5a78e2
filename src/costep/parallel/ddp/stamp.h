#pragma once

// A *stamp* is a few numbers that the ranks compare in each synchronised pass.
// It travels with the last bucket, and so is averaged like a gradient. For that
// each bit has two slots, and a rank puts 1 in the one for its value. A sum of
// zeros is zero in any dtype and order, so the ranks differ exactly if both
// slots of some bit are not. A rank can abstain by leaving both at zero.

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <cstring>
#include <optional>

namespace costep::detail {

enum StampField : std::uint8_t { kPassField, kWeightsField, kBuffersField };

using Stamp = std::array<std::optional<std::uint32_t>, 3>;

inline constexpr std::int64_t kSlotsPerField = 64;
inline constexpr std::int64_t kStampSlots = Stamp().size() * kSlotsPerField;

/// The slots are the last elements of `flags`, which is on the CPU.
inline std::byte* slots_of(const at::Tensor& flags, std::size_t field) {
  return static_cast<std::byte*>(flags.data_ptr()) +
         (flags.numel() - kStampSlots + field * kSlotsPerField) *
             flags.itemsize();
}

/// `one` is a 1 of the flags' dtype.
inline void write_stamp(const Stamp& stamp, const at::Tensor& flags,
                        const at::Tensor& one) {
  const std::size_t item = flags.itemsize();
  const void* set = one.const_data_ptr();
  for (std::size_t field = 0; field < stamp.size(); ++field) {
    std::byte* slots = slots_of(flags, field);
    std::memset(slots, 0, kSlotsPerField * item);
    for (int bit = 0; stamp[field] && bit < kSlotsPerField / 2; ++bit) {
      std::memcpy(slots + (2 * bit + (*stamp[field] >> bit & 1)) * item, set,
                  item);
    }
  }
}

enum class Agreement : std::uint8_t { kAllAbstain, kSame, kDifferent };

/// What the ranks have said, once `flags` are reduced.
inline Agreement read_stamp(StampField field, const at::Tensor& flags) {
  const std::size_t item = flags.itemsize();
  const std::byte* slot = slots_of(flags, field);
  std::int64_t set = 0;
  for (std::int64_t i = 0; i < kSlotsPerField; ++i, slot += item) {
    set += std::any_of(slot, slot + item,
                       [](std::byte b) { return b != std::byte{}; })
               ? 1
               : 0;
  }
  return set == 0                    ? Agreement::kAllAbstain
         : set == kSlotsPerField / 2 ? Agreement::kSame
                                     : Agreement::kDifferent;
}

}  // namespace costep::detail
