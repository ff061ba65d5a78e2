#pragma once

#include <exception>
#include <memory>
#include <stdexcept>
#include <string>

#include "costep/error.h"

namespace costep::rpc {

/// A call had no answer in time. The callee may still run it.
class TimeoutError : public CommError {
 public:
  using CommError::CommError;
};

/// An exception, in a form that can travel.
struct Failure {
  std::string type;       ///< The name of its C++ or Python class.
  std::string message;    ///< Its own message.
  std::string traceback;  ///< Python's, or the name of the C++ function.
  std::string worker;     ///< The name of the worker that threw it.
  std::string pickle;     ///< What Python needs to raise the same class.
};

/// The called function threw.
class RemoteError : public Error {
 public:
  explicit RemoteError(Failure failure);

  const Failure& failure() const { return *failure_; }

 private:
  std::shared_ptr<const Failure> failure_;
};

namespace detail {

using costep::detail::message_of;
using costep::detail::refuse;

/// The type and message of `error`, or all of a RemoteError's failure.
Failure describe(const std::exception_ptr& error);

}  // namespace detail
}  // namespace costep::rpc
