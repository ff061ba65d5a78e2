#pragma once

#include <sstream>

#include "costep/base_error.h"

namespace costep::checkpoint {

/// A checkpoint cannot be written, or is missing, damaged, of a newer format or
/// of another model.
class CheckpointError : public Error {
 public:
  using Error::Error;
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
