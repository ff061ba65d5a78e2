#include <pybind11/chrono.h>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <torch/csrc/utils/pybind.h>

#include "bindings/checkpoint/entries.h"
#include "costep/elastic/batches.h"
#include "costep/elastic/run.h"

namespace costep::python {
namespace {

using Milliseconds = std::chrono::milliseconds;

/// Calls a method of a costep.elastic._Program, from C++.
auto method_of(const py::object& program, const char* name) {
  return [held = share(py::object(program.attr(name)))](const auto&... args) {
    const py::gil_scoped_acquire gil;
    try {
      (*held)(args...);
    } catch (const py::error_already_set& error) {
      if (error.matches(
              py::module_::import("costep._errors").attr("CommError"))) {
        throw CommError(std::string(py::str(error.value())));
      }
      throw;
    }
  };
}

/// KeyboardInterrupt and SystemExit are no errors of the job.
bool ends_only_this_rank(const std::exception_ptr& error) {
  const py::gil_scoped_acquire gil;
  try {
    std::rethrow_exception(error);
  } catch (const py::error_already_set& raised) {
    if (raised.matches(PyExc_Exception)) {
      return false;
    }
    // The traceback's frames hold the old state. They must let it go, since a
    // rank that saves before it leaves builds a second one.
    if (raised.trace()) {
      py::module_::import("traceback").attr("clear_frames")(raised.trace());
    }
    return true;
  } catch (...) {
    return false;
  }
}

/// Returns false if the job was completed without this rank.
bool run_elastic(const py::object& program, std::int64_t steps, int min_ranks,
                 const std::optional<std::string>& directory,
                 Milliseconds save_every,
                 std::optional<std::int64_t> snapshot_every, int copies,
                 Milliseconds silence, Milliseconds patience,
                 Milliseconds timeout,
                 const std::optional<c10::intrusive_ptr<c10d::Store>>& store) {
  elastic::Options options{
      .min_ranks = min_ranks,
      .directory = directory,
      .save_every = save_every,
      .snapshot_every = snapshot_every,
      .copies = copies,
      .silence = silence,
      .patience = patience,
      .group = {.timeout = timeout, .interrupt = signal_check()}};
  if (store) {
    options.store = [&] { return *store; };
  }
  const elastic::detail::Program glue{
      .build = method_of(program, "build"),
      .entries = state_maker(program.attr("entries")),
      .step = [step = method_of(program, "step")](
                  std::int64_t index, const Group&) { step(index); },
      .drop = method_of(program, "drop"),
      .leaves = ends_only_this_rank};
  const py::gil_scoped_release no_gil;
  try {
    elastic::detail::run(glue, steps, options);
    return true;
  } catch (const elastic::Finished&) {
    return false;
  }
}

}  // namespace

void bind_elastic(py::module_& module) {
  module.def("run_elastic", &run_elastic);
  py::class_<elastic::Batches>(module, "Batches")
      .def(py::init<std::int64_t, std::int64_t, bool, std::uint64_t>())
      .def("steps_per_pass", &elastic::Batches::steps_per_pass)
      .def("share",
           [](elastic::Batches& self, std::int64_t index, int rank, int size) {
             const auto [indices, weight] = self.share(index, rank, size);
             return std::pair(indices, weight);
           });
}

}  // namespace costep::python
