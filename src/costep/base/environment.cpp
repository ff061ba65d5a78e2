#include "costep/base/environment.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>

#include "costep/error.h"

namespace costep::detail {

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\n\v\f\r";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return std::string(trimmed(value != nullptr ? value : ""));
}

int whole_number(const char* name, int low, int high) {
  const std::string value = variable(name);
  // PyTorch reads the same variables with Python's int(), which takes a plus.
  const char* first = value.data() + (value.starts_with('+') ? 1 : 0);
  const char* last = value.data() + value.size();
  int parsed = 0;
  const auto [end, error] = std::from_chars(first, last, parsed);
  if (error != std::errc{} || end != last || parsed < low || parsed > high) {
    refuse(name, " must be a whole number from ", low, " to ", high,
           ", but is ", value.empty() ? "not set" : "'" + value + "'");
  }
  return parsed;
}

bool is_switched_on(const char* name, std::string_view on,
                    std::string_view off) {
  const std::string value = variable(name);
  if (!value.empty() && value != on && value != off) {
    refuse(name, " must be '", on, "' or '", off, "', but is '", value, "'");
  }
  return value == on;
}

}  // namespace costep::detail
