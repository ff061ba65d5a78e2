#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <torch/csrc/utils/pybind.h>

#include "bindings/rpc/glue.h"
#include "bindings/rpc/training.h"
#include "bindings/rpc/values.h"
#include "bindings/rpc/worker.h"
#include "costep/base/environment.h"
#include "costep/rpc/core/start.h"

namespace costep::python {
namespace {

using detail::Rendezvous;
using rpc::AgentOptions;
using rpc::Destination;
using rpc::WorkerInfo;
using rpc::detail::Message;
using rpc::detail::Outcome;
using rpc::detail::Reference;
using rpc::detail::Unpacker;
using NoGil = py::call_guard<py::gil_scoped_release>;
using Address = std::variant<int, std::string>;

// PyTorch's way to ask for the default.
constexpr double kUnsetTimeout = -1;

/// Needs the GIL. Empty for the default.
Destination::Timeout timeout_of(py::handle timeout) {
  const double seconds =
      timeout.is_none() ? kUnsetTimeout : PyFloat_AsDouble(timeout.ptr());
  if (PyErr_Occurred() != nullptr) {
    PyErr_Clear();
    detail::refuse("a timeout must be a number of seconds, but is a ",
                   Py_TYPE(timeout.ptr())->tp_name);
  }
  return seconds == kUnsetTimeout ? Destination::Timeout()
                                  : rpc::Seconds(seconds);
}

Destination destination(const Address& to, Destination::Timeout timeout = {}) {
  return std::visit(
      [&](const auto& worker) { return Destination(worker, timeout); }, to);
}

/// Whether to send it takes less time than to hand the GIL over and back, and
/// touches neither a graph nor a reference.
bool is_slight(const Message& request) {
  constexpr size_t kMostBytes = 16 << 10;
  size_t bytes = request.body.size();
  for (const at::Tensor& tensor : request.tensors) {
    if (!tensor.is_cpu() || tensor.layout() != at::kStrided) {
      return false;
    }
    bytes += tensor.numel() * tensor.itemsize();
  }
  return bytes <= kMostBytes && request.references.empty() &&
         !rpc::detail::Scope::context_of_thread();
}

template <auto start>
auto start_call(const Worker& worker, const Address& to, py::handle timeout,
                const std::optional<std::string>& native, py::tuple call) {
  const Destination where = destination(to, timeout_of(timeout));
  Message request =
      native ? native_request(*native, call) : python_request(call);
  if constexpr (std::same_as<decltype(start), decltype(&rpc::detail::call)>) {
    if (is_slight(request)) {
      if (auto outcome = worker.core().calls().try_start(where, request)) {
        return outcome;
      }
    }
  }
  // Outlives the release, as dropping a Python tensor needs the GIL.
  const std::vector<at::Tensor> tensors = request.tensors;
  const py::gil_scoped_release no_gil;
  return start(worker.core(), where, std::move(request));
}

void translate_remote_errors() {
  py::register_local_exception_translator([](std::exception_ptr error) {
    try {
      std::rethrow_exception(std::move(error));
    } catch (const rpc::RemoteError& caught) {
      const auto& [type, message, traceback, worker, pickle] = caught.failure();
      const py::object raised =
          glue().rebuild(py::bytes(type), py::bytes(message),
                         py::bytes(traceback), worker, py::bytes(pickle));
      py::set_error(py::type::handle_of(raised), raised);
    } catch (const c10::Error& caught) {
      py::set_error(PyExc_RuntimeError, caught.what_without_backtrace());
    }
  });
}

void bind_start_up(py::module_& module) {
  module.def("number_in", [](const char* variable) -> std::optional<int> {
    if (!detail::is_set(variable)) {
      return std::nullopt;
    }
    return detail::whole_number(variable, 0, std::numeric_limits<int>::max());
  });
  py::class_<AgentOptions>(module, "AgentOptions", py::module_local())
      .def(py::init())
      .def_readwrite("num_worker_threads", &AgentOptions::num_worker_threads)
      .def_readwrite("rpc_timeout", &AgentOptions::rpc_timeout)
      .def_readwrite("init_timeout", &AgentOptions::init_timeout)
      .def_readwrite("heartbeat_timeout", &AgentOptions::heartbeat_timeout)
      .def_readwrite("max_queued_bytes", &AgentOptions::max_queued_bytes)
      .def_readwrite("device_maps", &AgentOptions::device_maps)
      .def_readwrite("secret", &AgentOptions::secret)
      .def_readwrite("insecure", &AgentOptions::insecure);

  py::class_<Rendezvous>(module, "Rendezvous", py::module_local())
      .def(py::init(
          [](const c10::intrusive_ptr<c10d::Store>& store, int rank, int size) {
            return Rendezvous{detail::Store(store), rank, size};
          }))
      .def_static("from_env",
                  [](AgentOptions options, std::optional<int> rank,
                     std::optional<int> size) -> Rendezvous {
                    options.interrupt = signal_check();
                    const py::gil_scoped_release no_gil;
                    auto deadline = rpc::detail::start_up_deadline(options);
                    if (rank && size) {
                      rpc::detail::check_place(*rank, *size);
                      return {detail::store_from_env(*rank, *size, deadline),
                              *rank, *size};
                    }
                    Rendezvous found = detail::rendezvous_from_env(deadline);
                    if (rank.value_or(found.rank) != found.rank ||
                        size.value_or(found.size) != found.size) {
                      detail::refuse(
                          "pass both rank and world_size, or neither: by the ",
                          "environment this is rank ", found.rank, " of ",
                          found.size);
                    }
                    return found;
                  });
}

void bind_worker(py::module_& module) {
  py::class_<Worker>(module, "Worker")
      .def(py::init<const std::string&, const Rendezvous&, AgentOptions>())
      .def("start", &Worker::start)
      .def("shutdown",
           [](Worker& self, bool graceful, py::handle timeout) {
             self.shutdown(graceful,
                           timeout_of(timeout).value_or(rpc::Seconds()));
           })
      .def("expect_exit", [](const Worker& self) { self.core().expect_exit(); })
      .def("call", &start_call<rpc::detail::call>)
      .def("remote", &start_call<rpc::detail::call_remote>)
      .def("own",
           [](const Worker& self, py::object value) {
             return rpc::detail::own(self.core(),
                                     hold_object(std::move(value)));
           })
      .def("info",
           [](const Worker& self, const std::optional<Address>& worker) {
             const auto& core = self.core();
             const WorkerInfo& info =
                 core.workers()[worker ? core.rank_of(destination(*worker))
                                       : core.rank()];
             return std::pair(info.name, info.id);
           })
      .def("statistics", [](const Worker& self) {
        const Message counts = rpc::detail::pack_all(self.core().statistics());
        Unpacker in(counts);
        return unpack_object(in);
      });
}

void await(const Outcome& outcome) {
  if (!outcome.done()) {
    const py::gil_scoped_release no_gil;
    outcome.wait();
  }
}

void bind_outcome(py::module_& module) {
  py::class_<Outcome, std::shared_ptr<Outcome>>(module, "Outcome")
      .def("wait", &await)
      .def("set_unread", &Outcome::set_unread)
      .def("take",
           [](Outcome& self) {
             await(self);
             const Message result = std::move(self.get());
             Unpacker in(result);
             return unpack_object(in);
           })
      .def("on_done", [](Outcome& self, py::function callback) {
        self.on_done([held = share(std::move(callback))](Outcome&) mutable {
          const py::gil_scoped_acquire gil;
          try {
            (*std::exchange(held, nullptr))();
          } catch (py::error_already_set& error) {
            error.discard_as_unraisable("an RPC future's callback");
          }
        });
      });
}

void bind_reference(py::module_& module) {
  py::class_<Reference, std::shared_ptr<Reference>>(module, "Reference")
      .def_property_readonly("id", &Reference::id)
      .def("is_owner", &Reference::is_owner)
      .def("wait_until_made", &Reference::wait_until_made, NoGil())
      .def("confirmed", &Reference::confirmed, NoGil())
      .def("owner",
           [](const Reference& self) {
             return std::pair(self.owner().name, self.owner().id);
           })
      .def("local_value",
           [](Reference& self, py::handle timeout) {
             const auto limit = timeout_of(timeout);
             if (!self.is_owner() || !self.ready().done()) {
               const py::gil_scoped_release no_gil;
               self.local_value(limit);
             }
             return object_of(self.local_value());
           })
      .def("fetch", [](Reference& self, py::handle timeout) {
        const auto limit = timeout_of(timeout);
        const py::gil_scoped_release no_gil;
        return self.fetch(limit, /*for_python=*/true);
      });
}

}  // namespace

PYBIND11_MODULE(_rpc, module) {
  translate_errors();
  translate_remote_errors();
  bind_start_up(module);
  bind_outcome(module);
  bind_reference(module);
  bind_worker(module);
  bind_training(module);
  module.def("is_available", &rpc::is_available);
  module.def("require_available", &rpc::detail::require_transport);
  module.def("attached_tensor", &attached_tensor);
  module.def("attached_reference", &attached_reference);
}

}  // namespace costep::python
