// costep._comm: the c10d back end, differentiable collectives and thread ranks.

#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/utils/pybind.h>

#include "bindings/backward_errors.h"
#include "bindings/common.h"
#include "costep/comm/c10d/handoff_lock.h"
#include "costep/comm/c10d/torch_backend.h"
#include "costep/comm/functional.h"
#include "costep/comm/functional/linear_map.h"
#include "costep/comm/group_state.h"
#include "costep/comm/network/backends.h"
#include "costep/comm/spawn.h"
#include "costep/comm/threads/alarm.h"
#include "costep/comm/threads/thread_rank.h"

namespace costep::python {
namespace {

using NoGil = py::call_guard<py::gil_scoped_release>;
using detail::from_c10d;

/// What the ranks of one thread world share.
struct ThreadWorld {
  explicit ThreadWorld(unsigned size)
      : handoff(size <= std::thread::hardware_concurrency()
                    ? std::make_shared<detail::HandoffLock>()
                    : nullptr) {}

  std::shared_ptr<detail::Alarm> alarm = std::make_shared<detail::Alarm>();
  std::shared_ptr<detail::HandoffLock> handoff;
};

c10::intrusive_ptr<c10d::Backend> create_backend(
    const c10d::DistributedBackendOptions& request, const Group* world,
    const ThreadWorld* threads) {
  const Interrupt interrupt = threads != nullptr
                                  ? detail::Alarm::watch(threads->alarm, {})
                                  : Interrupt(signal_check());
  const py::gil_scoped_release no_gil;
  return detail::connect_backend(
      request, interrupt, world,
      threads != nullptr ? threads->handoff : nullptr);
}

c10::intrusive_ptr<c10d::Backend> new_nccl(
    const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
    std::chrono::milliseconds timeout) {
  const py::gil_scoped_acquire gil;
  return py::module_::import("costep._groups")
      .attr("new_nccl")(store, rank, size, timeout)
      .cast<c10::intrusive_ptr<c10d::Backend>>();
}

void bind_group(py::module_& module) {
  py::class_<Group>(module, "Group")
      .def(py::init([](const c10::intrusive_ptr<c10d::ProcessGroup>& group) {
        return Group::from_c10d(group, {.timeout = detail::timeout_of(*group),
                                        .interrupt = signal_check(),
                                        .gpu_backend = new_nccl});
      }))
      .def("backend", &Group::backend)
      .def("abort", &Group::abort, NoGil())
      .def("store",
           [](const Group& group) {
             return detail::state_of(group)
                 .store.value()
                 .under("torch")
                 .unwrap();
           })
      .def("rank", &Group::rank)
      .def("size", &Group::size)
      .def("timings",
           [](const Group& group) {
             const Timings timings = [&] {
               const py::gil_scoped_release no_gil;
               return group.timings();
             }();
             py::list ranks;
             for (const auto& [compute, waiting, wire, bytes] : timings.ranks) {
               ranks.append(py::make_tuple(compute, waiting, wire, bytes));
             }
             return py::make_tuple(ranks, timings.slowest(), timings.table(),
                                   timings.numbers());
           })
      .def("counters", [](const Group& group) {
        const Counters counters = group.counters();
        return std::tuple(
            counters.calls, counters.bytes,
            std::chrono::duration<double>(counters.waited).count());
      });
  module.def("create_backend", &create_backend);
  module.def(
      "end_communicator",
      [](const c10::intrusive_ptr<c10d::Backend>& backend,
         const c10::intrusive_ptr<c10d::Store>& store) {
        detail::end_communicator(*backend, detail::Store(store));
      },
      NoGil());
  module.def("backend_over", &detail::backend_over);
}

void bind_functional(py::module_& module) {
  namespace F = functional;
  using Tensors = std::vector<at::Tensor>;
  using Splits = std::vector<std::int64_t>;
  using Op = c10d::ReduceOp;
  module.def(
      "all_reduce",
      [](const at::Tensor& x, const Op& op, const Group& group,
         bool replicated) {
        return F::all_reduce(
            x, from_c10d(op), group,
            replicated ? F::Loss::kReplicated : F::Loss::kPerRank);
      },
      NoGil());
  module.def("all_gather", &F::all_gather, NoGil());
  module.def("all_gather_single", &F::all_gather_single, NoGil());
  module.def(
      "reduce_scatter",
      [](const Tensors& xs, const Op& op, const Group& group) {
        return F::reduce_scatter(xs, from_c10d(op), group);
      },
      NoGil());
  module.def(
      "reduce_scatter_single",
      [](const at::Tensor& x, const Op& op, std::int64_t dim,
         const Group& group) {
        return F::reduce_scatter_single(x, from_c10d(op), dim, group);
      },
      NoGil());
  module.def(
      "all_to_all",
      [](const Tensors& xs, const Group& group) {
        return F::all_to_all(xs, group);
      },
      NoGil());
  module.def(
      "all_to_all_single",
      [](const at::Tensor& x, const Splits& received, const Splits& sent,
         const Group& group) {
        return F::all_to_all_single(x, received, sent, group);
      },
      NoGil());
  module.def("broadcast", &F::broadcast, NoGil());
  module.def(
      "reduce",
      [](const at::Tensor& x, int root, const Op& op, const Group& group) {
        return F::reduce(x, root, from_c10d(op), group);
      },
      NoGil());
  module.def("gather", &F::gather, NoGil());
  module.def(
      "sync_batch_norm",
      [](const at::Tensor& x,
         const std::array<std::optional<at::Tensor>, 5>& own,
         std::optional<double> momentum, double eps, const Group& group) {
        const auto nth = [&](int i) { return own[i].value_or(at::Tensor()); };
        return F::sync_batch_norm(
            x, {nth(0), nth(1), nth(2), nth(3), nth(4), momentum, eps}, group);
      },
      NoGil());
  module.def(
      "scatter",
      [](const Tensors& xs, int root, const Group& group) {
        return F::scatter(xs, root, group);
      },
      NoGil());
}

void bind_threads(py::module_& module) {
  using detail::ThreadRank;
  py::class_<ThreadWorld>(module, "ThreadWorld")
      .def(py::init<unsigned>())
      .def("sound_alarm",
           [](const ThreadWorld& world, const std::string& reason) {
             world.alarm->sound(reason);
           });
  module.def("share_of_threads", &ThreadRank::share_of_threads);
  module.def("run_as_thread_rank", [](int threads, const py::function& body) {
    const ThreadRank own_globals(threads);
    return body(default_generator());
  });
}

}  // namespace

PYBIND11_MODULE(_comm, module) {
  translate_errors();
  detail::translate_adjoint_errors(raise_in_python);
  bind_group(module);
  bind_functional(module);
  bind_threads(module);
}

}  // namespace costep::python
