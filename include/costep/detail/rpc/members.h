#pragma once

// Counts what a rule holds, to tell whether its options are all of it.

#include <type_traits>

namespace costep::rpc::detail {

/// Initialises any one member. It passes over an aggregate, such as an array or
/// a base class, so that the members of that are initialised one by one.
struct AnyMember {
  template <class T>
    requires(!std::is_aggregate_v<T> || std::is_empty_v<T>)
  operator T() const&;  // NOLINT(*-explicit-*)
};

/// The number of members of an aggregate, with those of its arrays and bases.
template <class Aggregate, class... Members>
constexpr int count_members() {
  if constexpr (requires { Aggregate{Members{}..., AnyMember{}}; }) {
    return count_members<Aggregate, Members..., AnyMember>();
  } else {
    return sizeof...(Members);
  }
}

}  // namespace costep::rpc::detail
