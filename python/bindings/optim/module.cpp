// costep._optim: the C++ half of costep.optim.

#include <pybind11/stl.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/python_variable.h>

#include "bindings/backward_errors.h"
#include "bindings/optim/mirror.h"
#include "bindings/optim/own_parts.h"
#include "costep/optim/applied.h"
#include "costep/optim/backward_watch.h"

namespace costep::python {
namespace {

/// Runs `prepare`, and then `update` without the GIL, between a pull and a
/// publication.
StepResult run_step(
    Mirror& mirror, py::handle source, const auto& update,
    c10::function_ref<void()> prepare = [] {}) {
  const auto lock = mirror.lock();
  mirror.pull(source);
  prepare();
  StepResult result;
  {
    const py::gil_scoped_release released;
    result = update(mirror.optimizer());
  }
  mirror.publish(source);
  mirror.rest();
  return result;
}

StepResult step(Mirror& mirror, py::handle source,
                std::optional<double> loss_scale, py::handle scaler_scale,
                py::handle found_inf) {
  StepOptions options{
      .loss_scale = loss_scale,
      .scaler_scale = tensor_or_none(scaler_scale, "grad_scale"),
      .found_inf = tensor_or_none(found_inf, "found_inf"),
      .non_blocking = true};
  return run_step(
      mirror, source,
      [&](Optimizer& optimizer) { return optimizer.step(options); },
      [&] { clip_across_ranks(mirror, source, {}, options); });
}

std::vector<at::Tensor> gradients_from(const py::iterable& gradients) {
  std::vector<at::Tensor> grads;
  for (const py::handle grad : gradients) {
    grads.push_back(tensor_or_none(grad, "a gradient"));
  }
  return grads;
}

StepResult apply_gradients(Mirror& mirror, py::handle source,
                           const py::iterable& gradients) {
  const std::vector<at::Tensor> grads = gradients_from(gradients);
  StepOptions options{.non_blocking = true};
  return run_step(
      mirror, source,
      [&](Optimizer& optimizer) {
        return optimizer.apply_gradients(grads, options);
      },
      [&] {
        mirror.core().check_count(grads.size());
        clip_across_ranks(mirror, source, grads, options);
      });
}

/// The step of an optimizer over DTensors, whose `source` has their local
/// shards. `add_up` takes a squared norm for each of `kinds`, which numbers
/// the gradients by how they are divided, and returns the whole norm.
StepResult step_shards(Mirror& mirror, py::handle source,
                       const py::iterable& gradients,
                       const std::vector<std::size_t>& kinds,
                       const py::function& add_up, py::handle scaler_scale,
                       py::handle found_inf) {
  const std::vector<at::Tensor> grads = gradients_from(gradients);
  StepOptions options{
      .scaler_scale = tensor_or_none(scaler_scale, "grad_scale"),
      .found_inf = tensor_or_none(found_inf, "found_inf"),
      .non_blocking = true};
  const StepResult result = run_step(
      mirror, source,
      [&](Optimizer& optimizer) {
        return optimizer.apply_gradients(grads, options);
      },
      [&] {
        if (!kinds.empty()) {
          options.grad_norm = add_up(squared_norms_by_kind(mirror.core(), kinds,
                                                           grads, options))
                                  .cast<double>();
        }
      });
  mirror.forget();
  return result;
}

void zero_grad(Mirror& mirror, py::handle source, bool set_to_none) {
  const auto lock = mirror.lock();
  mirror.pull_params(source);
  std::optional<py::gil_scoped_release> released;
  // To drop a gradient that Python has seen takes the GIL. A placement that
  // seals them may have to complete a failed pass with the other ranks.
  if (!set_to_none || mirror.core().seals_gradients()) {
    released.emplace();
  }
  mirror.optimizer().zero_grad(set_to_none);
  released.reset();
  mirror.rest();
}

void create_state(Mirror& mirror, py::handle source) {
  const auto lock = mirror.lock();
  mirror.pull(source);
  std::vector<detail::ParamState>& states = mirror.core().states;
  mirror.core().for_each_param(
      [&](const ParamGroup& group, std::size_t index, const at::Tensor& param) {
        states[index] = states[index].completed(group, param, index);
      });
  mirror.publish(source);
  mirror.forget();
}

/// A backward pass that failed has not published the state that it created.
void publish(Mirror& mirror, py::handle source) {
  const auto lock = mirror.lock();
  mirror.publish(source);
}

/// The C++ optimizer, up to date with `source`, for the other modules.
std::shared_ptr<detail::OptimizerCore> core(Mirror& mirror, py::handle source) {
  const auto lock = mirror.lock();
  mirror.pull(source);
  return mirror.optimizer().core();
}

/// Completes "this optimizer is ...", if it has a placement.
const char* placement(Mirror& mirror) {
  const auto lock = mirror.lock();
  const auto& placement = mirror.core().placement;
  return placement ? placement->description() : nullptr;
}

bool seals_gradients(Mirror& mirror) {
  const auto lock = mirror.lock();
  return mirror.core().seals_gradients();
}

/// Whether the state is divided among all ranks.
bool is_divided(Mirror& mirror) {
  const auto lock = mirror.lock();
  return mirror.core().seals_gradients() ||
         mirror.core().is(detail::Placement::Kind::kZero);
}

void require_whole_state(Mirror& mirror) {
  const auto lock = mirror.lock();
  mirror.core().require_whole_state();
}

void consolidate(Mirror& mirror, py::handle source, std::optional<int> to) {
  run_step(mirror, source, [&](Optimizer& optimizer) {
    optimizer.consolidate_state_dict(to);
    return StepResult{};
  });
}

/// Called after `state` has been replaced with a whole one.
void adopt_state(Mirror& mirror, py::handle source) {
  const auto lock = mirror.lock();
  mirror.forget();
  if (const auto& placement = mirror.core().placement) {
    mirror.pull_state(source);
    placement->adopt_state(mirror.core(), /*whole=*/true);
  }
}

/// The placement holds `source`, which holds the mirror, so all three live
/// until leave_backward().
void enter_backward(Mirror& mirror, const py::object& source,
                    std::int64_t accumulation_steps, bool register_hook) {
  const auto held = share(source);
  const auto before = [&mirror, held] {
    const py::gil_scoped_acquire gil;
    const auto lock = mirror.lock();
    mirror.pull(*held);
  };
  const auto after = [&mirror, held] {
    const py::gil_scoped_acquire gil;
    const auto lock = mirror.lock();
    mirror.publish(*held);
    held->attr("_opt_called") = true;  // what schedulers ask about
  };
  const auto lock = mirror.lock();
  mirror.pull(source);
  detail::place_in_backward({mirror.optimizer().core(),
                             {accumulation_steps, register_hook},
                             {before, after, raise_in_python}});
}

void leave_backward(Mirror& mirror, py::handle source) {
  run_step(mirror, source, [&](Optimizer& optimizer) {
    remove_optimizer_from_backward(optimizer);
    return StepResult{};
  });
}

std::vector<ParamGroup> checked_groups(const std::string& rule,
                                       const py::list& dicts) {
  const OptionReader reader(rule);
  std::vector<ParamGroup> groups;
  for (const py::handle dict : dicts) {
    groups.push_back(reader.group_from(dict));
  }
  detail::check_groups(groups);
  detail::check_shapes(groups);
  return groups;
}

py::list restore(const std::string& rule, const py::list& dicts,
                 const py::list& saved) {
  py::list restored;
  for (const ParamGroup& group : checked_groups(rule, dicts)) {
    for (const at::Tensor& param : group.params) {
      const std::size_t index = restored.size();
      const NamedTensors tensors =
          read_state(group.rule.erased(), saved[index]);
      const py::dict state = saved[index].attr("copy")();
      write_state(group.rule.erased(),
                  detail::ParamState::restored(group, param, tensors, index),
                  state);
      restored.append(state);
    }
  }
  return restored;
}

/// Replaces the tensors of `state` that are in 8 bits by their values.
void decode_state(const std::string& rule, const py::dict& state,
                  const std::vector<std::int64_t>& sizes) {
  if (std::ranges::count(AnyRule::names(), rule) == 0) {
    return;
  }
  const AnyRule defaults = AnyRule::named(rule);
  const NamedTensors tensors = read_state(defaults.erased(), state);
  for (const Slot& slot : defaults.erased().slots) {
    if (slot.name != nullptr && tensors.contains(slot.name)) {
      state[slot.name] = py::reinterpret_steal<py::object>(THPVariable_Wrap(
          detail::decoded({}, tensors.at(slot.name), slot, sizes)));
    }
  }
}

std::vector<std::string_view> instruction_sets() {
  std::vector<std::string_view> names;
  for (const kernels::Isa isa : kernels::supported_isas()) {
    names.push_back(kernels::name_of(isa));
  }
  return names;
}

detail::Countdown new_countdown(std::function<void()> at_zero) {
  const py::gil_scoped_acquire gil;
  const py::cpp_function finish(std::move(at_zero),
                                py::call_guard<py::gil_scoped_release>());
  return
      [hook = share(
           py::module_::import("costep._compiled").attr("Countdown")(finish))] {
        const py::gil_scoped_acquire again;
        return c10::SafePyObject(hook->attr("added")().release().ptr(),
                                 getPyInterpreter());
      };
}

}  // namespace

PYBIND11_MODULE(_optim, module) {
  detail::set_countdown_maker(new_countdown);
  translate_errors();
  using Core = detail::OptimizerCore;
  const py::class_<Core, std::shared_ptr<Core>> opaque(module, "Core");
  py::class_<StepResult>(module, "Result")
      .def(py::init())
      .def("wait", [](const StepResult& self) {
        const py::gil_scoped_release released;
        const StepResult result = self.wait();
        return std::pair(result.grad_norm, result.skipped);
      });
  py::class_<Mirror>(module, "Mirror")
      .def(py::init<std::string>())
      .def("step", &step)
      .def("apply_gradients", &apply_gradients)
      .def("step_shards", &step_shards)
      .def("has_subclasses", &Mirror::has_subclasses)
      .def("step_param", &Mirror::step_param)
      .def("zero_grad", &zero_grad)
      .def("create_state", &create_state)
      .def("publish", &publish)
      .def("core", &core)
      .def("placement", &placement)
      .def("seals_gradients", &seals_gradients)
      .def("has_new_gradients",
           [](Mirror& self) {
             const auto lock = self.lock();
             return self.core().has_new_gradients();
           })
      .def("is_divided", &is_divided)
      .def("show_state", &Mirror::show_state)
      .def("require_whole_state", &require_whole_state)
      .def("consolidate", &consolidate)
      .def("adopt_state", &adopt_state)
      .def("enter_backward", &enter_backward)
      .def("leave_backward", &leave_backward);
  module.def("check_groups",
             [](const std::string& rule, const py::list& dicts) {
               checked_groups(rule, dicts);
             });
  module.def("options_of", [](const std::string& rule, const py::dict& dict) {
    const ParamGroup group = OptionReader(rule).group_from(dict);
    return std::pair(std::string(group.rule.name()), group.options());
  });
  module.def("restore", &restore);
  module.def("decode_state", &decode_state);
  module.def("instruction_sets", &instruction_sets);
  module.def("instruction_set", [] {
    const detail::Kernels chosen;
    return chosen.aten ? "aten" : kernels::name_of(chosen.isa);
  });
}

}  // namespace costep::python
