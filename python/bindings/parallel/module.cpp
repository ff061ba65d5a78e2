// costep._parallel: the C++ half of DistributedDataParallel and
// ZeroRedundancyOptimizer.

#include <pybind11/stl.h>
#include <torch/csrc/distributed/c10d/comm.hpp>
#include <torch/csrc/utils/pybind.h>

#include "bindings/backward_errors.h"
#include "bindings/parallel/module_view.h"
#include "costep/detail/parallel/replica.h"
#include "costep/parallel/ddp/reducer.h"
#include "costep/parallel/sharding/fuse.h"
#include "costep/parallel/zero.h"

namespace costep::python {
namespace {

using NoGil = py::call_guard<py::gil_scoped_release>;
using Core = std::shared_ptr<detail::OptimizerCore>;
using detail::Replica;

/// A function that any thread can call and drop without the GIL.
std::function<void()> callback_of(py::object function) {
  return [held = share(std::move(function))] {
    const py::gil_scoped_acquire gil;
    (*held)();
  };
}

std::unique_ptr<Replica> make_replica(py::handle module,
                                      Replica::TensorsByName params,
                                      Replica::TensorsByName buffers,
                                      py::object slots,
                                      std::vector<at::Tensor> sparse,
                                      const Group& group,
                                      const DataParallelOptions& options) {
  const auto live_buffers = [held = share(std::move(slots))] {
    const py::gil_scoped_acquire gil;
    return held->cast<BufferSlots&>().tensors();
  };
  const auto other_launches = [] {
    const py::gil_scoped_acquire gil;
    return py::module_::import("costep._torch_private")
        .attr("count_nccl_launches")()
        .cast<std::int64_t>();
  };
  const Replica::Model model{
      module.ptr(),      std::move(params), std::move(buffers), live_buffers,
      std::move(sparse), raise_in_python,   other_launches};
  const py::gil_scoped_release no_gil;
  return std::make_unique<Replica>(model, group, options);
}

/// The bucket as PyTorch's hooks know it.
std::shared_ptr<c10d::GradBucket> torch_bucket(const GradBucket& bucket) {
  std::vector<std::size_t> offsets;
  std::vector<std::size_t> lengths;
  std::vector<c10::IntArrayRef> sizes;
  for (std::size_t offset = 0; const at::Tensor& param : bucket.parameters) {
    offsets.push_back(offset);
    lengths.push_back(param.numel());
    sizes.push_back(param.sizes());
    offset += param.numel();
  }
  return std::make_shared<c10d::GradBucket>(
      bucket.index, bucket.index + (bucket.is_last ? 1 : 2), bucket.buffer,
      offsets, lengths, sizes, bucket.parameters, std::nullopt);
}

/// `start(bucket)` returns the function that waits for the result.
void set_hook(Replica& replica, py::object start) {
  const auto hook = [held = share(std::move(start))](const GradBucket& bucket) {
    const py::gil_scoped_acquire gil;
    return callback_of((*held)(torch_bucket(bucket)));
  };
  const py::gil_scoped_release no_gil;
  replica.reducer()->set_hook(detail::make_hooked(
      nullptr, hook, replica.options().find_unused_parameters));
}

void fuse(const std::shared_ptr<detail::Reducer>& reducer, const Core& core,
          detail::Timing timing, bool shard_gradients, py::object before,
          py::object after) {
  const detail::Fusion fusion{
      core,
      timing,
      shard_gradients,
      1,
      {callback_of(std::move(before)), callback_of(std::move(after))}};
  const py::gil_scoped_release no_gil;
  detail::fuse(reducer, fusion);
}

void set_join(detail::Joiner& joiner, bool enabled, bool divide,
              py::object notify) {
  joiner.options = {enabled, divide, callback_of(std::move(notify))};
}

void bind_reducer(py::module_& module) {
  using detail::Reducer;
  py::enum_<detail::Timing>(module, "Timing")
      .value("IN_STEP", detail::Timing::kInStep)
      .value("IN_BACKWARD", detail::Timing::kInBackward)
      .value("UNATTENDED", detail::Timing::kUnattended);
  py::class_<Reducer, std::shared_ptr<Reducer>>(
      module, "Reducer", py::release_gil_before_calling_cpp_dtor(),
      py::dynamic_attr())
      .def("fuse", &fuse)
      .def("unfuse", &detail::unfuse, NoGil())
      .def(
          "compress",
          [](Reducer& reducer, at::ScalarType dtype) {
            reducer.compress(dtype);
          },
          NoGil())
      .def("has_unfrozen", &Reducer::has_unfrozen)
      .def("is_frozen", &Reducer::is_frozen)
      .def("mean_loss", &Reducer::mean_loss, NoGil())
      .def("graph_bytes", &Reducer::graph_bytes)
      .def("suspend", &Reducer::suspend)
      .def("set_broadcast_buffers", &Reducer::set_broadcast_buffers)
      .def("set_join",
           [](Reducer& reducer, bool enabled, bool divide, py::object notify) {
             set_join(reducer.joiner(), enabled, divide, std::move(notify));
           });
  module.def("wrapper_of", [](const std::vector<at::Tensor>& params) {
    return detail::wrapper_of(params);
  });
}

void bind_replica(py::module_& module) {
  py::class_<Structure>(module, "Structure")
      .def(py::init<std::vector<py::dict>>())
      .def("has_changed", &Structure::has_changed);
  py::class_<BufferSlots>(module, "BufferSlots")
      .def(py::init())
      .def("before_forward", &BufferSlots::before_forward)
      .def("follow", &BufferSlots::follow);
  py::class_<detail::StepNotifier>(module, "StepNotifier")
      .def(py::init())
      .def("before_step",
           [](detail::StepNotifier& self, std::size_t count, py::handle list) {
             const py::gil_scoped_release no_gil;
             self.before_step(count, [&] {
               const py::gil_scoped_acquire gil;
               return list().cast<std::vector<at::Tensor>>();
             });
           })
      .def("after_step", &detail::StepNotifier::after_step);
  py::class_<DataParallelOptions>(module, "Options")
      .def(
          py::init<std::optional<double>, bool, bool, bool, bool, bool, bool>(),
          py::arg("bucket_cap_mb"), py::arg("broadcast_buffers"),
          py::arg("init_sync"), py::arg("gradient_as_bucket_view"),
          py::arg("find_unused_parameters"), py::arg("check_replicas"),
          py::arg("static_graph"));
  // Ending a GPU's communicator waits for the peers, which may be threads.
  py::class_<Replica>(module, "Replica",
                      py::release_gil_before_calling_cpp_dtor())
      .def(py::init(&make_replica))
      .def_property_readonly("reducer", &Replica::reducer)
      .def("follow_module", &Replica::follow_module, NoGil())
      .def("before_forward",
           [](Replica& self) {
             // To take the GIL back is slow, and only this waits for the peers.
             std::optional<py::gil_scoped_release> no_gil;
             if (self.reducer()->is_stranded()) {
               no_gil.emplace();
             }
             self.before_forward();
           })
      .def("after_forward", &Replica::after_forward, NoGil())
      .def("set_hook", &set_hook)
      .def("follow", &Replica::follow, NoGil())
      .def("end_join", &Replica::end_join, NoGil());
}

void bind_zero(py::module_& module) {
  using detail::Joiner;
  using detail::TensorOwners;
  py::class_<Joiner, std::shared_ptr<Joiner>>(module, "Joiner")
      .def("set_join", &set_join)
      .def("set_step",
           [](const std::shared_ptr<Joiner>& self, py::object step) {
             self->enrol(self.get(), "step()", self,
                         callback_of(std::move(step)));
           })
      .def("follow", &Joiner::follow, NoGil());
  module.def(
      "place_zero",
      [](detail::OptimizerCore& core, const Group& group) {
        auto joiner = std::make_shared<Joiner>(group.duplicate());
        detail::place_zero(core, joiner);
        return joiner;
      },
      NoGil());
  py::class_<TensorOwners>(module, "TensorOwners")
      .def(py::init([](const Group& group) {
        const py::gil_scoped_release no_gil;
        return std::make_unique<TensorOwners>(group);
      }))
      .def_property_readonly("joiner", &TensorOwners::joiner)
      .def("begin_step", &TensorOwners::begin_step, NoGil())
      .def("add", &TensorOwners::add, NoGil())
      .def("publish", &TensorOwners::publish, NoGil());
}

}  // namespace

PYBIND11_MODULE(_parallel, module) {
  translate_errors();
  bind_reducer(module);
  bind_replica(module);
  bind_zero(module);
}

}  // namespace costep::python
