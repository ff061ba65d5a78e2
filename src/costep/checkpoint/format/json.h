#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "costep/checkpoint/error.h"

namespace costep::checkpoint::detail {

/// A JSON value. Objects keep their order, and integers stay apart from other
/// numbers. Asking for another kind than it holds is a CheckpointError.
///
/// nlohmann/json reads and writes the text. Its own value is not used, since it
/// searches an ordered object for each key that is added, and since its header
/// would slow the build of every part.
class Json {
 public:
  using Array = std::vector<Json>;
  using Object = std::vector<std::pair<std::string, Json>>;

  // NOLINTBEGIN(*-explicit-*)
  Json() = default;
  Json(bool flag) : data_(flag) {}
  Json(std::int64_t number) : data_(number) {}
  Json(double finite) : data_(finite) {}
  Json(const char* text) : data_(std::string(text)) {}
  Json(std::string text) : data_(std::move(text)) {}
  Json(Array array) : data_(std::move(array)) {}
  Json(Object object) : data_(std::move(object)) {}
  Json(const std::vector<std::int64_t>& numbers)
      : data_(Array(numbers.begin(), numbers.end())) {}
  // NOLINTEND(*-explicit-*)

  /// Takes RFC 8259, without repeated keys, integers beyond 64 bits, or more
  /// than 256 levels.
  static Json parse(std::string_view text);

  /// Compact text, on one line. Numbers parse back to the same bits.
  std::string dump() const;

  template <class T>
  const T* get_if() const {
    return std::get_if<T>(&data_);
  }
  template <class T>
  T* get_if() {
    return std::get_if<T>(&data_);
  }

  bool is_null() const { return data_.index() == 0; }
  const std::string& text() const { return get<std::string>("a string"); }
  const Array& array() const { return get<Array>("a list"); }
  const Object& object() const { return get<Object>("a dict"); }

  /// An integer that is not negative, and an array of them.
  std::int64_t count() const;
  std::vector<std::int64_t> counts() const;

  /// The member of an object, or null. Position `hint` is tried first.
  const Json* find(std::string_view key, std::size_t hint = 0) const;
  const Json& at(std::string_view key) const;

  bool operator==(const Json& other) const;

 private:
  template <class T>
  const T& get(const char* expected) const {
    if (!std::holds_alternative<T>(data_)) {
      mismatch(expected);
    }
    return std::get<T>(data_);
  }
  [[noreturn]] void mismatch(const char* expected) const;

  std::variant<std::monostate, bool, std::int64_t, double, std::string, Array,
               Object>
      data_;
};

bool is_utf8(std::string_view text);

}  // namespace costep::checkpoint::detail
