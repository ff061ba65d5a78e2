#include "bindings/optim/mirror.h"

#include <unordered_map>

namespace costep::python {
namespace {

/// Visits each parameter, and None at the end of each group.
void walk_groups(const py::list& groups, const auto& visit) {
  for (const py::handle group : groups) {
    const py::list params = group.cast<py::dict>()["params"];
    for (const py::handle param : params) {
      visit(param.ptr());
    }
    visit(Py_None);
  }
}

/// Visits the dict of states, then each key and value in it and in its values.
void walk_states(const py::dict& states, const auto& visit) {
  visit(states.ptr());
  PyObject* key = nullptr;
  PyObject* state = nullptr;
  for (Py_ssize_t i = 0; PyDict_Next(states.ptr(), &i, &key, &state) != 0;) {
    visit(key);
    visit(state);
    PyObject* value = nullptr;
    // For anything but a dict this yields nothing.
    for (Py_ssize_t j = 0; PyDict_Next(state, &j, &key, &value) != 0;) {
      visit(key);
      visit(value);
    }
  }
}

/// The attribute `state`, which must not be converted: that would copy it.
py::dict states_of(py::handle source) {
  py::object states = source.attr("state");
  if (PyDict_Check(states.ptr()) == 0) {
    detail::refuse("optimizer.state must be a dict, not ",
                   Py_TYPE(states.ptr())->tp_name);
  }
  return states;
}

}  // namespace

Mirror::Mirror(const std::string& rule)
    : reader_(AnyRule::named(rule)), single_{{}, AnyRule::named(rule)} {}

std::unique_lock<std::recursive_mutex> Mirror::lock() {
  std::unique_lock lock(core().mutex, std::try_to_lock);
  if (!lock) {
    const py::gil_scoped_release released;
    lock.lock();
  }
  return lock;
}

void Mirror::pull_params(py::handle source) {
  const py::list groups = source.attr("param_groups");
  const auto walk = [&](const auto& visit) { walk_groups(groups, visit); };
  if (!is_unchanged(groups_seen_, walk)) {
    read_groups(groups);
    groups_seen_ = snapshot_of(walk);
    params_.assign(groups_seen_.begin(), groups_seen_.end());
    std::erase_if(params_, [](py::handle object) { return object.is_none(); });
    states_seen_.clear();
  }
}

void Mirror::read_groups(const py::list& groups) {
  if (core().placement) {
    detail::refuse("this optimizer is ", core().placement->description(),
                   ", so its parameters cannot change");
  }
  std::vector<ParamGroup> read;
  std::size_t count = 0;
  for (const py::handle dict : groups) {
    read.push_back(reader_.params_from(dict));
    count += read.back().params.size();
  }
  detail::check_groups(read);
  core().groups = std::move(read);
  core().states.assign(count, {});
  known_options_.assign(groups.size(), {});
  swappable_ = py::module_::import("torch.__future__")
                   .attr("get_swap_module_params_on_conversion")()
                   .cast<bool>();
  core().for_each_param(
      [&](const ParamGroup&, std::size_t, const at::Tensor& param) {
        swappable_ |= param.key_set().has(c10::DispatchKey::Python);
      });
}

void Mirror::forget() {
  if (!core().placement) {
    core().groups.clear();
    core().states.clear();
    params_.clear();
    groups_seen_.clear();
    states_seen_.clear();
  }
}

void Mirror::pull(py::handle source) {
  publish(source);  // what a placement has made since the last call
  pull_params(source);
  const py::list groups = source.attr("param_groups");
  for (std::size_t g = 0; g < groups.size(); ++g) {
    reader_.read(groups[g], core().groups.at(g), known_options_.at(g));
  }
  // Sharded state can be edited while it is consolidated.
  if (const auto& placement = core().placement;
      pull_state(source) && placement && placement->shards_state() &&
      placement->is_consolidated()) {
    placement->adopt_state(core());
  }
}

bool Mirror::pull_state(py::handle source) {
  const py::dict states = states_of(source);
  const auto walk = [&](const auto& visit) { walk_states(states, visit); };
  if (is_unchanged(states_seen_, walk)) {
    return false;
  }
  read_states(states);
  states_seen_ = snapshot_of(walk);
  return true;
}

detail::ParamState Mirror::state_from(py::handle dict, const ParamGroup& group,
                                      std::size_t index) const {
  const detail::ErasedRule& rule = group.rule.erased();
  const NamedTensors state = read_state(rule, dict);
  reader_.check_whole(state, index);
  return detail::ParamState::from_named(rule, state, index);
}

void Mirror::read_states(const py::dict& states) {
  std::unordered_map<PyObject*, py::handle> by_param;
  for (const auto& [param, state] : states) {
    by_param.emplace(param.ptr(), state);
  }
  std::vector<detail::ParamState> read(params_.size());
  core().for_each_param(
      [&](const ParamGroup& group, std::size_t index, const at::Tensor&) {
        if (const auto found = by_param.find(params_[index].ptr());
            found != by_param.end()) {
          read[index] = state_from(found->second, group, index);
        }
      });
  core().states = std::move(read);
}

void Mirror::publish(py::handle source) {
  if (std::ranges::none_of(core().states, &detail::ParamState::renewed)) {
    return;
  }
  const py::dict states = states_of(source);
  core().for_each_param(
      [&](const ParamGroup& group, std::size_t index, const at::Tensor&) {
        if (detail::ParamState& state = core().states[index]; state.renewed) {
          const detail::ErasedRule& rule = group.rule.erased();
          if (state.named(rule).empty()) {
            // Not emptied, since the result of state_dict() shares the dict.
            states.attr("pop")(params_[index], py::none());
          } else {
            write_state(rule, state,
                        states.attr("setdefault")(params_[index], py::dict()));
          }
          state.renewed = false;
        }
      });
  states_seen_.clear();
}

void Mirror::step_param(py::handle source, const py::dict& options,
                        std::size_t index, py::handle param, py::handle grad) {
  const at::Tensor weight = tensor_or_none(param, "a parameter");
  const at::Tensor gradient = tensor_or_none(grad, "a gradient");
  detail::check_param(weight, index);
  const auto held = lock();
  reader_.read(options, single_, known_single_);
  if (!gradient.defined()) {
    return;
  }
  const py::dict states = states_of(source);
  detail::ParamState state =
      state_from(states.attr("get")(param, py::dict()), single_, index);
  {
    const py::gil_scoped_release released;
    detail::Step step(core().kernels, 1);
    step.add(single_, index, weight, gradient, state);
    step.run({});
  }
  if (state.renewed) {
    write_state(single_.rule.erased(), state,
                states.attr("setdefault")(param, py::dict()));
  }
}

}  // namespace costep::python
