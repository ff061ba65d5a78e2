#include "bindings/rpc/training.h"

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "bindings/checkpoint/convert.h"
#include "bindings/rpc/values.h"
#include "bindings/rpc/worker.h"
#include "costep/optim/operands.h"
#include "costep/rpc/autograd.h"
#include "costep/rpc/autograd/backward.h"
#include "costep/rpc/optim/owners.h"

namespace costep::python {
namespace {

using rpc::detail::Blueprint;
using rpc::detail::OwnedOptimizer;
using rpc::detail::Owners;

/// Converts as if `object` had come from a Python caller.
template <class T>
T from_python(py::handle object) {
  rpc::detail::Message message;
  rpc::detail::Packer out(message);
  pack_portable(out, object);
  return rpc::detail::result_of<T>(message);
}

/// Runs a costep.rpc._python_optimizer.PythonOptimizer.
class PythonOptimizer final : public OwnedOptimizer {
 public:
  // It lends gradients through `.grad`, which hogwild trainers would share.
  PythonOptimizer(rpc::detail::Core& core, const Blueprint& blueprint)
      : OwnedOptimizer(core, blueprint, /*always_locks=*/true) {
    const py::gil_scoped_acquire gil;
    object_ =
        share(py::module_::import("costep.rpc._python_optimizer")
                  .attr("PythonOptimizer")(
                      groups(), pickles(blueprint.settings), blueprint.states));
  }

  std::string defaults() const {
    const py::gil_scoped_acquire gil;
    return object_->attr("defaults")().cast<std::string>();
  }

 private:
  static py::list pickles(const Settings& settings) {
    py::list list;
    for (const auto& group : settings) {
      list.append(py::bytes(group.pickle));
    }
    return list;
  }

  /// Hands over the options, and returns each parameter's max_grad_norm.
  std::vector<std::optional<double>> configure(const Settings& settings) {
    const py::gil_scoped_acquire gil;
    return object_->attr("configure")(pickles(settings))
        .cast<std::vector<std::optional<double>>>();
  }

  double measure(const Settings& settings, const Tensors& grads) override {
    Tensors clipped;
    for (std::size_t i = 0; const auto& limit : configure(settings)) {
      if (const at::Tensor& grad = grads.at(i++); limit && grad.defined()) {
        clipped.push_back(grad.is_sparse() ? grad.coalesce() : grad);
      }
    }
    return detail::squared_norm_any({}, clipped, 1);
  }

  void apply(const Settings& settings, const Tensors& grads,
             std::optional<double> grad_norm) override {
    Tensors clipped = grads;
    for (std::size_t i = 0; const auto& limit : configure(settings)) {
      if (at::Tensor& grad = clipped.at(i++);
          limit && grad_norm && grad.defined()) {
        grad = grad.mul(kernels::Scaling{*limit}.factor({.norm = *grad_norm}));
      }
    }
    const py::gil_scoped_acquire gil;
    object_->attr("apply")(clipped);
  }

  std::vector<NamedTensors> copy_state() override {
    const py::gil_scoped_acquire gil;
    return object_->attr("state")().cast<std::vector<NamedTensors>>();
  }

  checkpoint::Value::List export_state() override {
    const py::gil_scoped_acquire gil;
    return to_value(object_->attr("export_state")())
        .as<checkpoint::Value::List>();
  }

  void import_state(const checkpoint::Value::List& states) override {
    const py::gil_scoped_acquire gil;
    object_->attr("import_state")(from_value(states));
  }

  std::shared_ptr<py::object> object_;
};

void bind_autograd(py::module_& module) {
  using NoGil = py::call_guard<py::gil_scoped_release>;
  py::class_<autograd::Context>(module, "Context")
      .def(py::init([](const Worker& worker) {
        return std::make_unique<autograd::Context>(worker.core());
      }))
      .def_property_readonly("id", &autograd::Context::id)
      .def("close", &autograd::Context::close);
  module.def("current_context", &rpc::detail::id_of_current_context);
  module.def(
      "backward",
      [](const Worker& worker, int64_t context_id,
         const std::vector<at::Tensor>& roots, bool retain_graph) {
        rpc::detail::backward(worker.core(), context_id, roots, retain_graph);
      },
      NoGil());
  module.def(
      "backward_on_owner",
      [](int64_t context_id,
         const std::shared_ptr<rpc::detail::Reference>& root,
         bool retain_graph) {
        rpc::detail::backward_on_owner(context_id, root, retain_graph);
      },
      NoGil());
  module.def(
      "gradients",
      [](const Worker& worker, int64_t context_id) {
        return rpc::detail::gradients_of(worker.core(), context_id);
      },
      NoGil());
}

void bind_owners(py::module_& module) {
  py::class_<Owners>(module, "Owners")
      .def(py::init([](py::tuple description) {
        auto blueprint = from_python<Blueprint>(description);
        const py::gil_scoped_release no_gil;
        return Owners(std::move(blueprint));
      }))
      .def("step",
           [](const Owners& self, int64_t context_id, py::list groups) {
             const auto settings = from_python<Owners::Settings>(groups);
             const StepResult result = [&] {
               const py::gil_scoped_release no_gil;
               return self.step(context_id, settings);
             }();
             if (result.skipped &&
                 PyErr_WarnEx(PyExc_UserWarning, rpc::detail::kNoGradients,
                              1) != 0) {
               throw py::error_already_set();
             }
             return result.grad_norm;
           })
      .def("zero_grad",
           [](const Owners& self, int64_t context_id) {
             const py::gil_scoped_release no_gil;
             self.zero_grad(context_id);
           })
      .def("state", &Owners::state, py::call_guard<py::gil_scoped_release>())
      .def("defaults",
           [](const Owners& self) { return py::bytes(self.defaults()); });
}

}  // namespace

void bind_training(py::module_& module) {
  bind_autograd(module);
  bind_owners(module);
}

void add_python_optimizers(rpc::Functions& functions) {
  functions.add(rpc::detail::kMakePythonOptimizer,
                [](rpc::Agent& agent, const Blueprint& blueprint) {
                  const auto optimizer = std::make_shared<PythonOptimizer>(
                      rpc::detail::core_of(agent), blueprint);
                  return std::pair(rpc::detail::OwnedRef(agent, optimizer),
                                   optimizer->defaults());
                });
}

}  // namespace costep::python
