#include "costep/rpc/error.h"

#include <c10/util/Exception.h>
#include <c10/util/Type.h>

#include <typeinfo>
#include <utility>

namespace costep::rpc {

RemoteError::RemoteError(Failure failure)
    : Error(c10::str("on worker '", failure.worker, "': ", failure.type, ": ",
                     failure.message, failure.traceback.empty() ? "" : "\n",
                     failure.traceback)),
      failure_(std::make_shared<Failure>(std::move(failure))) {}

Failure detail::describe(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const RemoteError& caught) {
    return caught.failure();
  } catch (const c10::Error& caught) {
    return {c10::demangle(typeid(caught).name()),
            caught.what_without_backtrace()};
  } catch (const std::exception& caught) {
    return {c10::demangle(typeid(caught).name()), caught.what()};
  } catch (...) {
    return {"unknown", message_of(error)};
  }
}

}  // namespace costep::rpc
