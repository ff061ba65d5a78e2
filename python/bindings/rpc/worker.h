#pragma once

#include "bindings/common.h"
#include "costep/comm/bootstrap/rendezvous.h"
#include "costep/rpc/agent.h"

namespace costep::python {

/// An agent that also serves Python callables. Its methods need the GIL.
class Worker {
 public:
  /// Connects to the job, but serves nothing before `start`.
  Worker(const std::string& name, const detail::Rendezvous& rendezvous,
         rpc::AgentOptions options);

  void start();
  void shutdown(bool graceful, rpc::Seconds timeout);

  rpc::detail::Core& core() const { return *core_; }

 private:
  void retire();

  std::shared_ptr<rpc::detail::Core> core_;
  // Ends only in `shutdown`, and not even there if a function is stuck.
  rpc::Agent* agent_ = nullptr;
};

/// The request that calls the C++ function of that name.
rpc::detail::Message native_request(const std::string& function,
                                    py::tuple args);

/// The request for `call`: a tuple of a callable, its arguments, its keyword
/// arguments and None; or of an RRef, those, and the name of its value's
/// method.
rpc::detail::Message python_request(py::tuple call);

}  // namespace costep::python
