#include "costep/checkpoint/format/checksum.h"

#include "costep/checkpoint/error.h"

namespace costep::checkpoint::detail {

Checksum& Checksum::add(std::string_view bytes) {
  XXH64_update(&state_, bytes.data(), bytes.size());
  return *this;
}

std::string Checksum::hex() const {
  XXH64_canonical_t bytes;
  XXH64_canonicalFromHash(&bytes, XXH64_digest(&state_));
  return to_hex({reinterpret_cast<const char*>(&bytes), sizeof(bytes)});
}

std::string from_hex(std::string_view digits) {
  std::optional<std::string> bytes = costep::detail::from_hex(digits);
  if (!bytes) {
    fail("expected pairs of hexadecimal digits");
  }
  return *std::move(bytes);
}

}  // namespace costep::checkpoint::detail
