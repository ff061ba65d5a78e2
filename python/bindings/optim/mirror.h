#pragma once

#include <mutex>
#include <vector>

#include "bindings/optim/convert.h"
#include "bindings/optim/loans.h"
#include "bindings/snapshot.h"
#include "costep/optim/core.h"
#include "costep/optim/optimizer.h"

namespace costep::python {

/// A C++ optimizer that follows a Python one.
///
/// Schedulers, checkpoint libraries and users edit `param_groups` and `state`
/// freely, so those dicts are the truth. Before each use the mirror reads the
/// options again, and the rest if any object was replaced. After it, it puts
/// the tensors that the step created into `state`. Both sides share tensors.
class Mirror {
 public:
  explicit Mirror(const std::string& rule);

  Optimizer& optimizer() { return optimizer_; }
  detail::OptimizerCore& core() { return *optimizer_.core(); }

  /// Takes the optimizer's lock. Its holder may be waiting for the GIL, so this
  /// waits without it.
  std::unique_lock<std::recursive_mutex> lock();

  /// Brings the groups' parameters up to date with `source`.
  void pull_params(py::handle source);

  /// Brings parameters, options and state up to date with `source`.
  void pull(py::handle source);

  /// Brings the state alone up to date.
  void pull_state(py::handle source);

  /// Puts new state into `source`.
  void publish(py::handle source);

  /// Makes `state` fit for the user's eyes, or refuses.
  void show_state(py::handle source);

  /// Updates parameter number `index`, of the group `options`, and reads
  /// nothing of the others. It is for an optimizer without a placement.
  void step_param(py::handle source, const py::dict& options, std::size_t index,
                  py::handle param, py::handle grad);

  /// Whether any parameter is of a subclass, and there is no placement.
  bool has_subclasses(py::handle source);

  /// Lets go of every tensor, unless a placement needs them.
  void forget();

  /// Ends a call. Modules convert some parameters with swap_tensors, which
  /// refuses a tensor that C++ holds, so those are not kept between calls.
  void rest() {
    if (swappable_) {
      forget();
    }
  }

 private:
  void read_groups(py::handle source, const py::list& groups);
  void write_states(const py::dict& states);
  void read_states(const py::dict& states);
  detail::ParamState state_from(py::handle dict, const ParamGroup& group,
                                std::size_t index) const;

  OptionReader reader_;
  ParamGroup single_;  // the options of the last step_param()
  std::vector<OptionValue> known_single_;
  Optimizer optimizer_{std::vector<ParamGroup>{}};
  std::vector<std::vector<OptionValue>> known_options_;  // of each group
  std::vector<py::handle> params_;  // owned by groups_seen_
  Snapshot groups_seen_;
  Snapshot states_seen_;
  std::optional<Loans> loans_;
  bool swappable_ = false;
  bool has_subclasses_ = false;
};

}  // namespace costep::python
