#pragma once

#include "costep/optim/core.h"
#include "costep/parallel/join/joiner.h"

namespace costep::detail {

/// The numbers that one update runs with, which all its ranks must share: the
/// options of the groups and of the step. `groups` must outlive it.
class Settings {
 public:
  /// Reads a scaler's tensors, which may wait for a GPU. With `is_replicated`,
  /// a group that has no such parameter is this rank's own affair.
  Settings(std::span<const ParamGroup> groups, const StepOptions& options,
           c10::function_ref<bool(const at::Tensor&)> is_replicated = {});

  std::span<const ParamGroup> groups() const {
    return borrowed_.empty() ? own_ : borrowed_;
  }
  const StepOptions& options() const { return options_; }

  /// Whether a scaler has found an overflow, so that no step follows.
  bool overflowed() const { return overflowed_; }

  std::uint64_t hash() const;

  /// Refuses on every rank, naming a setting, unless all have the same.
  void require_same(const Group& channel) const;

  /// Gives the idle ranks the root's, since their own are stale. All ranks call
  /// this.
  void share(const Group& channel, const Quorum& quorum);

 private:
  void for_each(const auto& visit) const;

  std::span<const ParamGroup> own_;
  std::vector<ParamGroup> borrowed_;
  std::vector<int> common_;  // the groups that count
  StepOptions options_;
  bool overflowed_;
};

}  // namespace costep::detail
