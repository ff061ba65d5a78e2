#include "bindings/optim/mirror.h"

#include <unordered_map>

#include "costep/optim/gradients.h"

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

/// What is behind the property `state`. To convert it would copy it.
py::dict states_of(py::handle source) {
  py::object states = source.attr("__dict__")["state"];
  if (PyDict_Check(states.ptr()) == 0) {
    detail::refuse("optimizer.state must be a dict, not ",
                   Py_TYPE(states.ptr())->tp_name);
  }
  return states;
}

/// Whether anything but the optimizer refers to its dicts of state.
bool has_held_dict(py::handle source) {
  const py::dict states = states_of(source);
  return states.ref_count() > 2 ||
         std::any_of(states.begin(), states.end(), [](const auto& item) {
           return item.second.ref_count() > 1;
         });
}

using View = detail::Placement::View;

}  // namespace

Mirror::Mirror(const std::string& rule)
    : reader_(rule), single_{{}, AnyRule::named(rule)} {}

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
    read_groups(source, groups);
    groups_seen_ = snapshot_of(walk);
    params_.assign(groups_seen_.begin(), groups_seen_.end());
    std::erase_if(params_, [](py::handle object) { return object.is_none(); });
    states_seen_.clear();
    if (core().placement) {
      pull_state(source);
    }
  }
}

void Mirror::read_groups(py::handle source, const py::list& groups) {
  if (core().view() == View::kOnDemand) {
    show_state(source);  // while its parameters are known
  }
  std::vector<ParamGroup> read;
  for (const py::handle dict : groups) {
    // A placement cuts its shards by the options.
    read.push_back(core().placement ? reader_.group_from(dict)
                                    : reader_.params_from(dict));
  }
  {
    const py::gil_scoped_release released;  // a placement may wait for peers
    core().set_groups(std::move(read));
  }
  core().states.assign(core().states.size(), {});
  loans_.reset();
  known_options_.assign(groups.size(), {});
  swappable_ = py::module_::import("torch.__future__")
                   .attr("get_swap_module_params_on_conversion")()
                   .cast<bool>();
  has_subclasses_ = false;
  core().for_each_param(
      [&](const ParamGroup&, std::size_t, const at::Tensor& param) {
        has_subclasses_ |= param.key_set().has(c10::DispatchKey::Python);
      });
  swappable_ |= has_subclasses_;
}

bool Mirror::has_subclasses(py::handle source) {
  const auto held = lock();
  if (core().placement) {
    return false;
  }
  publish(source);
  pull_params(source);
  rest();
  return has_subclasses_;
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
  pull_state(source);
  loans_.reset();
  if (core().view() == View::kLent) {
    loans_.emplace(core());
  }
}

void Mirror::pull_state(py::handle source) {
  const py::dict states = states_of(source);
  const auto walk = [&](const auto& visit) { walk_states(states, visit); };
  if (!is_unchanged(states_seen_, walk)) {
    read_states(states);
    states_seen_ = snapshot_of(walk);
  }
}

void Mirror::show_state(py::handle source) {
  const auto held = lock();
  if (core().view() == View::kOnDemand || core().view() == View::kHidden) {
    core().require_whole_state();
  }
  if (core().placement) {
    publish(source);
  }
}

detail::ParamState Mirror::state_from(py::handle dict, const ParamGroup& group,
                                      std::size_t index) const {
  const detail::ErasedRule& rule = group.rule.erased();
  const NamedTensors state = read_state(rule, dict);
  check_whole(reader_.named(rule.name).erased(), state, index);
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
  write_states(states_of(source));
  if (loans_ && core().view() == View::kOnDemand) {
    const Loans loans = *std::exchange(loans_, std::nullopt);
    if (has_held_dict(source) || loans.any_is_held(core())) {
      core().require_whole_state();
      loans.renew(core());
      write_states(states_of(source));
    }
  }
}

void Mirror::write_states(const py::dict& states) {
  states_seen_.clear();
  core().for_each_param(
      [&](const ParamGroup& group, std::size_t index, const at::Tensor&) {
        if (detail::ParamState& state = core().states[index]; state.renewed) {
          const py::dict dict =
              states.attr("setdefault")(params_[index], py::dict());
          write_state(group.rule.erased(), state, dict);
          if (dict.empty() && dict.ref_count() == 2) {
            states.attr("pop")(params_[index]);
          }
          state.renewed = false;
        }
      });
}

void Mirror::step_param(py::handle source, const py::dict& options,
                        std::size_t index, py::handle param, py::handle grad) {
  const at::Tensor weight = tensor_or_none(param, "a parameter");
  const at::Tensor gradient = tensor_or_none(grad, "a gradient");
  const auto held = lock();
  if (const AnyRule& rule = reader_.rule_of(options);
      rule.name() != single_.rule.name()) {
    single_.rule = rule;
    known_single_.clear();
  }
  reader_.read(options, single_, known_single_);
  detail::check_param(weight, index, single_.differentiable);
  detail::check_given_dtype(index, weight, gradient);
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
