#pragma once

// The types that can be arguments and results, and their Python twins:
//
//   bool, integers, enums, floating point    bool, int, float
//   std::string                              str (or bytes, coming in)
//   at::Tensor                               Tensor; None if undefined
//   RRef<T>                                  RRef
//   std::optional                            None or the value
//   std::vector                              list
//   at::IntArrayRef, going out               list
//   std::tuple, std::pair                    tuple
//   std::map, std::unordered_map             dict
//   a struct with `auto fields()`            tuple
//
// where `fields` returns `std::tie` of the members.

#include <concepts>
#include <optional>
#include <tuple>
#include <type_traits>
#include <utility>

#include "costep/detail/rpc/message.h"
#include "costep/rpc/error.h"

namespace costep::rpc::detail {

/// Specialised with `pack(Packer&, const T&)` and `T unpack(Unpacker&)`.
template <class T>
struct Codec;

template <class T>
concept Packable = requires { sizeof(Codec<std::remove_cvref_t<T>>); };

template <class T>
void pack(Packer& out, const T& value) {
  if constexpr (std::convertible_to<const T&, std::string_view>) {
    out.text(value);
  } else if constexpr (std::same_as<T, at::IntArrayRef>) {
    pack(out, value.vec());
  } else {
    static_assert(Packable<T>,
                  "this type cannot travel; give it fields(), or see codec.h");
    Codec<T>::pack(out, value);
  }
}

template <class T>
T unpack(Unpacker& in) {
  static_assert(Packable<T>,
                "this type cannot travel; give it fields(), or see codec.h");
  return Codec<T>::unpack(in);
}

/// A message of `values`.
template <class... Values>
Message pack_all(const Values&... values) {
  Message message;
  [[maybe_unused]] Packer out(message);
  (pack(out, values), ...);
  return message;
}

template <class T>
  requires std::is_arithmetic_v<T> || std::is_enum_v<T>
struct Codec<T> {
  static void pack(Packer& out, T value) {
    if constexpr (std::same_as<T, bool>) {
      out.boolean(value);
    } else if constexpr (std::floating_point<T>) {
      out.real(value);
    } else {
      out.integer(static_cast<int64_t>(value));
    }
  }
  static T unpack(Unpacker& in) {
    if constexpr (std::same_as<T, bool>) {
      return in.boolean();
    } else if constexpr (std::floating_point<T>) {
      return static_cast<T>(in.real());
    } else if constexpr (std::is_enum_v<T>) {
      return static_cast<T>(detail::unpack<std::underlying_type_t<T>>(in));
    } else {
      // A 64-bit unsigned integer travels as the signed one of the same bits.
      const int64_t value = in.integer();
      if (static_cast<int64_t>(static_cast<T>(value)) != value) {
        refuse(value, " does not fit an integer of ", 8 * sizeof(T), " bits");
      }
      return static_cast<T>(value);
    }
  }
};

template <>
struct Codec<std::string> {
  static std::string unpack(Unpacker& in) { return std::string(in.text()); }
};

template <>
struct Codec<at::Tensor> {
  static void pack(Packer& out, const at::Tensor& value) { out.tensor(value); }
  static at::Tensor unpack(Unpacker& in) { return in.tensor(); }
};

template <Packable T>
struct Codec<std::optional<T>> {
  static void pack(Packer& out, const std::optional<T>& value) {
    value ? detail::pack(out, *value) : out.none();
  }
  static std::optional<T> unpack(Unpacker& in) {
    return in.none() ? std::nullopt : std::optional(detail::unpack<T>(in));
  }
};

template <Packable T>
struct Codec<std::vector<T>> {
  static void pack(Packer& out, const std::vector<T>& values) {
    out.open(wire::Tag::kList, values.size());
    for (const T& value : values) {
      detail::pack(out, value);
    }
  }
  static std::vector<T> unpack(Unpacker& in) {
    std::vector<T> values;
    for (auto count = in.open(wire::Tag::kList); count > 0; --count) {
      values.push_back(detail::unpack<T>(in));
    }
    return values;
  }
};

template <class Map>
  requires Packable<typename Map::key_type> &&
           Packable<typename Map::mapped_type>
struct Codec<Map> {
  static void pack(Packer& out, const Map& map) {
    out.open(wire::Tag::kMap, map.size());
    for (const auto& [key, value] : map) {
      detail::pack(out, key);
      detail::pack(out, value);
    }
  }
  static Map unpack(Unpacker& in) {
    Map map;
    for (auto count = in.open(wire::Tag::kMap); count > 0; --count) {
      auto key = detail::unpack<typename Map::key_type>(in);
      map.emplace(std::move(key),
                  detail::unpack<typename Map::mapped_type>(in));
    }
    return map;
  }
};

template <class Tuple, class... Items>
struct TupleCodec {
  template <class Values>
  static void pack(Packer& out, const Values& values) {
    out.open(wire::Tag::kTuple, sizeof...(Items));
    std::apply([&](const auto&... item) { (detail::pack(out, item), ...); },
               values);
  }
  static Tuple unpack(Unpacker& in) {
    if (const auto count = in.open(wire::Tag::kTuple);
        count != sizeof...(Items)) {
      refuse("expected a tuple of ", sizeof...(Items), ", but got ", count);
    }
    return Tuple{detail::unpack<Items>(in)...};
  }
};

template <Packable... Items>
struct Codec<std::tuple<Items...>>
    : TupleCodec<std::tuple<Items...>, Items...> {};

template <Packable A, Packable B>
struct Codec<std::pair<A, B>> : TupleCodec<std::pair<A, B>, A, B> {};

template <class... Items>
Codec<std::tuple<Items...>> codec_of_fields(std::tuple<Items&...>);

template <class T>
  requires requires(T value) { codec_of_fields(value.fields()); }
struct Codec<T> {
  static void pack(Packer& out, const T& value) {
    // One `fields` serves both directions; this one only reads.
    const auto fields = const_cast<T&>(value).fields();
    decltype(codec_of_fields(fields))::pack(out, fields);
  }
  static T unpack(Unpacker& in) {
    T value{};
    value.fields() = decltype(codec_of_fields(value.fields()))::unpack(in);
    return value;
  }
};

}  // namespace costep::rpc::detail
