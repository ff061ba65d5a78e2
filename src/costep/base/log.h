#pragma once

#include <iostream>
#include <string>

namespace costep::detail {

/// Writes "costep: `text`" to standard error, in one piece.
inline void log_line(const std::string& text) {
  std::cerr << "costep: " + text + "\n";
}

}  // namespace costep::detail
