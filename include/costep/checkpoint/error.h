#pragma once

#include <sstream>
#include <stdexcept>

namespace costep::checkpoint {

/// A checkpoint cannot be written, or is missing, damaged, of a newer format or
/// of another model.
class CheckpointError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

namespace detail {

/// Throws a CheckpointError whose message is the streamed `parts`.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  throw CheckpointError(text.str());
}

}  // namespace detail
}  // namespace costep::checkpoint
