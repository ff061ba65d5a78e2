#include "bindings/rpc/worker.h"

#include <torch/csrc/Exceptions.h>

#include "bindings/rpc/glue.h"
#include "bindings/rpc/training.h"
#include "bindings/rpc/values.h"
#include "costep/rpc/core/builtins.h"
#include "costep/rpc/core/start.h"

namespace costep::python {
namespace {

using rpc::detail::Message;
using rpc::detail::Packer;
using rpc::detail::Responder;
using rpc::detail::Unpacker;

void respond(Responder& responder, py::object result) {
  if (responder.keeps_result()) {
    responder.succeed(hold_object(std::move(result)));
    return;
  }
  Message message;
  Packer out(message);
  pack_for_python(out, result);
  // The copy keeps the tensors until the GIL is back, as dropping them needs
  // it.
  const std::vector<at::Tensor> tensors = message.tensors;
  const py::gil_scoped_release no_gil;
  responder.send(std::move(message));
}

void respond_later(const std::shared_ptr<Responder>& responder,
                   py::handle future) {
  if (!py::hasattr(future, "add_done_callback")) {
    detail::refuse("an async_execution function must return a Future, but ",
                   "returned an object of type ",
                   Py_TYPE(future.ptr())->tp_name);
  }
  future.attr("add_done_callback")(
      py::cpp_function([responder](py::handle done) {
        try {
          respond(*responder, done.attr("wait")());
        } catch (...) {
          responder->fail(std::current_exception());
        }
      }));
}

void serve_python(rpc::Agent&, Unpacker& in,
                  const std::shared_ptr<Responder>& responder) {
  const py::gil_scoped_acquire gil;
  const py::tuple call = unpack_object(in);
  py::object function = call[0];
  if (const py::object method = call[3]; !method.is_none()) {
    function = function.attr("local_value")().attr(method);
  }
  const py::tuple args = call[1];
  const py::dict kwargs = call[2];
  auto result = py::reinterpret_steal<py::object>(
      PyObject_Call(function.ptr(), args.ptr(), kwargs.ptr()));
  if (!result) {
    throw py::error_already_set();
  }
  // PyTorch's decorator leaves the same mark, so either one works.
  if (py::hasattr(function, "_wrapped_async_rpc_function")) {
    respond_later(responder, result);
  } else {
    respond(*responder, std::move(result));
  }
}

rpc::Failure describe_error(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const py::error_already_set& caught) {
    const py::gil_scoped_acquire gil;
    const py::tuple fields = glue().describe(
        caught.value(), caught.trace() ? caught.trace() : py::none());
    const auto field = [&](int i) { return fields[i].cast<std::string>(); };
    return {field(0), field(1), field(2), "", field(3)};
  } catch (...) {
    return rpc::detail::describe(error);
  }
}

// PyTorch's hooks and Python functions leave their error in the thread's state.
std::exception_ptr capture_error() {
  try {
    throw;
  } catch (python_error& caught) {
    const py::gil_scoped_acquire gil;
    caught.restore();
    return std::make_exception_ptr(py::error_already_set());
  } catch (...) {
    return std::current_exception();
  }
}

// A lasting thread state spares each call making one, and keeps Python's
// thread-local data. Making it needs no GIL, so C++ functions never wait for
// it.
auto with_thread_state() {
  return [interpreter = PyInterpreterState_Get()](const auto& main) {
    PyThreadState* state = PyThreadState_New(interpreter);
    main();
    PyEval_RestoreThread(state);
    PyThreadState_Clear(state);
    PyThreadState_DeleteCurrent();
  };
}

}  // namespace

Worker::Worker(const std::string& name, const detail::Rendezvous& rendezvous,
               rpc::AgentOptions options) {
  glue();  // Imported now, rather than by the first call to arrive.
  options.interrupt = signal_check();
  rpc::Functions functions;
  rpc::detail::Registry::of(functions).add(std::string(rpc::detail::kPython),
                                           serve_python);
  add_python_optimizers(functions);
  rpc::detail::Binding binding{with_thread_state(), describe_error,
                               capture_error};
  const py::gil_scoped_release no_gil;
  core_ = rpc::detail::join_job(name, std::move(functions), options, rendezvous,
                                std::move(binding));
}

void Worker::start() { agent_ = new rpc::Agent(core_); }

void Worker::shutdown(bool graceful, rpc::Seconds timeout) {
  try {
    const py::gil_scoped_release no_gil;
    core_->shutdown(graceful, timeout);
  } catch (const UsageError&) {
    throw;  // Refused: the agent runs on.
  } catch (...) {
    retire();
    throw;
  }
  retire();
}

void Worker::retire() {
  rpc::Agent* agent = std::exchange(agent_, nullptr);
  const py::gil_scoped_release no_gil;
  rpc::detail::Pool& pool = core_->pool();
  if (!pool.runs_this_thread() &&
      pool.wait_idle(rpc::detail::after(std::chrono::seconds(2)))) {
    delete agent;
  }
}

Message native_request(const std::string& function, py::tuple args) {
  Message request = rpc::detail::pack_all(function);
  Packer out(request);
  for (const py::handle argument : args) {
    pack_portable(out, argument);
  }
  return request;
}

Message python_request(py::tuple call) {
  Message request = rpc::detail::pack_all(rpc::detail::kPython);
  Packer out(request);
  pack_for_python(out, call);
  return request;
}

}  // namespace costep::python
