#pragma once

#include <string_view>

#include "costep/rpc/functions.h"

namespace costep::rpc::detail {

/// Runs a pickled callable. Only Python workers have it.
inline constexpr std::string_view kPython = "<python>";

/// Returns a copy of a reference's value.
inline constexpr std::string_view kFetch = "costep::fetch";

/// The library's own functions run in lanes that users' cannot fill.
inline bool is_builtin(std::string_view name) {
  return name.starts_with("costep::");
}

/// Registers the functions that every worker serves.
void add_builtins(Functions& functions);

}  // namespace costep::rpc::detail
