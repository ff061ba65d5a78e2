#include "costep/checkpoint/format/checksum.h"

#include "costep/checkpoint/error.h"

namespace costep::checkpoint::detail {
namespace {

constexpr std::string_view kHexDigits = "0123456789abcdef";

}  // namespace

Checksum& Checksum::add(std::string_view bytes) {
  XXH64_update(&state_, bytes.data(), bytes.size());
  return *this;
}

std::string Checksum::hex() const {
  XXH64_canonical_t bytes;
  XXH64_canonicalFromHash(&bytes, XXH64_digest(&state_));
  return to_hex({reinterpret_cast<const char*>(&bytes), sizeof(bytes)});
}

std::string to_hex(std::string_view bytes) {
  std::string digits;
  for (const char byte : bytes) {
    digits += {kHexDigits[byte >> 4 & 15], kHexDigits[byte & 15]};
  }
  return digits;
}

std::string from_hex(std::string_view digits) {
  if (digits.size() % 2 != 0 ||
      digits.find_first_not_of(kHexDigits) != std::string_view::npos) {
    fail("expected pairs of hexadecimal digits");
  }
  std::string bytes;
  for (std::size_t i = 0; i < digits.size(); i += 2) {
    bytes += static_cast<char>(kHexDigits.find(digits[i]) << 4 |
                               kHexDigits.find(digits[i + 1]));
  }
  return bytes;
}

}  // namespace costep::checkpoint::detail
