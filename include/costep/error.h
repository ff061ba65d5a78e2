#pragma once

#include <c10/util/StringUtil.h>

#include <functional>

#include "costep/base_error.h"

namespace costep {

/// The caller's mistake: a bad argument, or calls in the wrong order. Nothing
/// has changed.
class UsageError : public Error {
 public:
  using Error::Error;
};

/// A failure of communication: a dead, late or disagreeing peer. A group has
/// then failed for good; RPC goes on between the living.
class CommError : public Error {
 public:
  using Error::Error;
};

/// Called about every 20 ms during a long wait, which it ends by throwing.
/// Python's Ctrl-C arrives this way.
using Interrupt = std::function<void()>;

namespace detail {

/// Throws a UsageError whose message is the streamed `parts`.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const Parts&... parts) {
  throw UsageError(c10::str(parts...));
}

/// The message of a caught exception.
inline std::string message_of(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& caught) {
    return caught.what();
  } catch (...) {
    return "an exception of unknown type";
  }
}

inline bool is_comm_error(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const CommError&) {
    return true;
  } catch (...) {
    return false;
  }
}

}  // namespace detail
}  // namespace costep
