// costep._averaging: the averagers, and the state of the gradient hook.

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "bindings/checkpoint/convert.h"
#include "bindings/common.h"
#include "costep/averaging/diloco.h"
#include "costep/averaging/exact_tensors.h"
#include "costep/averaging/hook.h"
#include "costep/comm/c10d/torch_work.h"

namespace costep::python {
namespace {

using NoGil = py::call_guard<py::gil_scoped_release>;
using Tensors = std::vector<at::Tensor>;
using checkpoint::Value;
using detail::HookSchedule;

/// Both ends of an averager's life may wait for thread ranks that need the GIL.
template <class Averager>
std::shared_ptr<ModelAverager> make_averager(const auto&... arguments) {
  const py::gil_scoped_release no_gil;
  return {new Averager(arguments...), [](const Averager* averager) {
            std::optional<py::gil_scoped_release> released;
            if (PyGILState_Check() != 0) {
              released.emplace();
            }
            delete averager;
          }};
}

void bind_averager(py::module_& module) {
  py::class_<ModelAverager, std::shared_ptr<ModelAverager>>(module, "Averager")
      .def_property("step", &ModelAverager::steps, &ModelAverager::set_steps)
      .def("is_due", &ModelAverager::is_due)
      .def(
          "average_parameters",
          [](ModelAverager& self, const Tensors& params,
             const ExtraTensors& extras) {
            self.average_parameters(params, extras);
          },
          NoGil())
      .def(
          "synchronize",
          [](ModelAverager& self, const Tensors& params,
             const ExtraTensors& extras) { self.synchronize(params, extras); },
          NoGil())
      .def("state_dict",
           [](const ModelAverager& self) {
             std::optional<py::gil_scoped_release> released(std::in_place);
             const Value state = self.state_dict();
             released.reset();
             return from_value(state);
           })
      .def("load_state_dict", [](ModelAverager& self, py::handle state) {
        const Value saved = to_value(state);
        const py::gil_scoped_release no_gil;
        self.load_state_dict(saved);
      });
  module.def(
      "average_parameters",
      [](const Tensors& params, const Group& group,
         const ExtraTensors& extras) {
        average_parameters(params, group, extras);
      },
      NoGil());
}

void bind_optimizer(py::module_& module) {
  module.def("require_local_update", &detail::require_local_update, NoGil());
  module.def("average_exactly", [](detail::OptimizerCore& core, bool moments,
                                   const py::function& average) {
    const py::gil_scoped_release no_gil;
    detail::average_exactly(core, moments, [&](const auto&... tensors) {
      const py::gil_scoped_acquire gil;
      average(tensors...);
    });
  });
}

void bind_schedules(py::module_& module) {
  using Count = std::int64_t;
  module.def("periodic",
             &make_averager<PeriodicModelAverager, Count, Count, Group>);
  module.def(
      "hierarchical",
      &make_averager<HierarchicalModelAverager,
                     HierarchicalModelAverager::SizeByPeriod, Count, Group>);
  module.def("diloco", [](Count period, Count warmup_steps, const Group& group,
                          const detail::OptimizerCore& outer, Count fragments,
                          Count delay, double keep_local, int compression,
                          double density, double error_decay) {
    return make_averager<DiLoCoAverager>(
        period, warmup_steps, group,
        DiLoCoOptions{outer.groups.at(0).rule, fragments, delay, keep_local,
                      static_cast<Compression>(compression), density,
                      error_decay});
  });
  module.def("default_outer_options", [](int compression) {
    const SGD rule = default_outer_rule(static_cast<Compression>(compression));
    return py::dict(py::arg("lr") = rule.lr,
                    py::arg("momentum") = rule.momentum,
                    py::arg("nesterov") = rule.nesterov);
  });
  module.def(
      "reset_diloco",
      [](ModelAverager& self) { dynamic_cast<DiLoCoAverager&>(self).reset(); },
      NoGil());
}

/// Starts to average a bucket, unless this rank keeps its own gradients.
std::optional<c10::intrusive_ptr<c10d::Work>> start_bucket(
    HookSchedule& state, const Group& all, const at::Tensor& buffer,
    bool is_last) {
  const Group group = state.next_group(all, is_last);
  if (!group.is_member()) {
    return std::nullopt;
  }
  // As in c10d, the write is hidden from autograd.
  Work work = group.async(
      [alias = buffer.variable_data()](const Group& own) {
        own.all_reduce(alias, ReduceOp::kAvg);
      },
      buffer);
  return c10::make_intrusive<detail::TorchWork>(
      group.rank(), c10d::OpType::ALLREDUCE, std::move(work), Tensors{buffer});
}

void bind_hook(py::module_& module) {
  py::class_<HookSchedule>(module, "HookState")
      .def(py::init([](const Group& group, const std::optional<Group>& subgroup,
                       std::int64_t start_iter, bool allreduce) {
        const py::gil_scoped_release no_gil;
        return std::make_unique<HookSchedule>(group, subgroup.value_or(Group()),
                                              start_iter, allreduce);
      }))
      .def_property("iter", &HookSchedule::iter, &HookSchedule::set_iter)
      .def("check_warmup", &HookSchedule::check_warmup)
      .def("start_bucket", &start_bucket);
}

}  // namespace

PYBIND11_MODULE(_averaging, module) {
  translate_errors();
  bind_averager(module);
  bind_optimizer(module);
  bind_schedules(module);
  bind_hook(module);
}

}  // namespace costep::python
