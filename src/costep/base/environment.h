#pragma once

// The one reader of environment variables. White space around a value does not
// count, and an empty variable is one that is not set.

#include <string>
#include <string_view>

namespace costep::detail {

/// `text` without the white space around it.
std::string_view trimmed(std::string_view text);

/// The value of a variable; empty if it is not set.
std::string variable(const char* name);

inline bool is_set(const char* name) { return !variable(name).empty(); }

/// The value of a variable that must be a whole number from `low` to `high`.
int whole_number(const char* name, int low, int high);

/// Whether a variable is `on`. If it is set, it must be that or `off`.
bool is_switched_on(const char* name, std::string_view on = "1",
                    std::string_view off = "0");

}  // namespace costep::detail
