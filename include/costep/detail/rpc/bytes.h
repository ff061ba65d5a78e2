#pragma once

#include <bit>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

namespace costep::rpc::detail::wire {

static_assert(std::endian::native == std::endian::little,
              "numbers travel as they lie in memory, little-endian");

/// The first byte of a value in a body, with what follows it.
enum class Tag : uint8_t {
  kNone,
  kBool,       ///< One byte.
  kInt,        ///< int64.
  kFloat,      ///< double.
  kString,     ///< A uint64 length and UTF-8.
  kBytes,      ///< A uint64 length and bytes.
  kPickle,     ///< A uint64 length and a Python pickle.
  kTensor,     ///< The uint32 index of a tensor in the packet.
  kReference,  ///< The uint32 index of a reference in the packet.
  kList,       ///< A uint64 count and that many values.
  kTuple,      ///< The same.
  kMap,        ///< A uint64 count and that many keys, each before its value.
};

/// Bytes that break the wire format or one of its limits.
class Malformed : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Throws Malformed with the text `fault` unless `condition` holds.
inline void require(bool condition, const char* fault) {
  if (!condition) {
    throw Malformed(fault);
  }
}

/// Appends a number or an enumerator.
template <class T>
  requires std::is_scalar_v<T>
void put(std::string& out, T value) {
  out.append(reinterpret_cast<const char*>(&value), sizeof(T));
}

/// Appends bytes, preceded by their count.
inline void put_sized(std::string& out, std::string_view bytes) {
  put<uint64_t>(out, bytes.size());
  out.append(bytes);
}

/// Reads what `put` and `put_sized` wrote, and never past the end.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  std::string_view rest() const { return rest_; }

  std::string_view take(uint64_t count) {
    require(count <= rest_.size(), "the data end too early");
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  template <class T>
  T get() {
    static_assert(!std::is_same_v<T, bool>, "not every byte is a valid bool");
    T value;
    take(sizeof(T)).copy(reinterpret_cast<char*>(&value), sizeof(T));
    return value;
  }

  std::string_view get_sized() { return take(get<uint64_t>()); }

 private:
  std::string_view rest_;
};

}  // namespace costep::rpc::detail::wire
