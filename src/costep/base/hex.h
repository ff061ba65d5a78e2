#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace costep::detail {

inline constexpr std::string_view kHexDigits = "0123456789abcdef";

/// Two lower-case digits for each byte.
inline std::string to_hex(std::string_view bytes) {
  std::string digits;
  for (const char byte : bytes) {
    digits += {kHexDigits[byte >> 4 & 15], kHexDigits[byte & 15]};
  }
  return digits;
}

/// The reverse, unless `digits` are anything else.
inline std::optional<std::string> from_hex(std::string_view digits) {
  if (digits.size() % 2 != 0 ||
      digits.find_first_not_of(kHexDigits) != std::string_view::npos) {
    return std::nullopt;
  }
  std::string bytes;
  for (std::size_t i = 0; i < digits.size(); i += 2) {
    bytes += static_cast<char>(kHexDigits.find(digits[i]) << 4 |
                               kHexDigits.find(digits[i + 1]));
  }
  return bytes;
}

}  // namespace costep::detail
