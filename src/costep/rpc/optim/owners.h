#pragma once

#include <string>
#include <vector>

#include "costep/checkpoint/format/json.h"
#include "costep/optim/step_options.h"
#include "costep/rpc/optim/owned_optimizer.h"

namespace costep::checkpoint::detail {
class Reader;
class Writer;
}  // namespace costep::checkpoint::detail

namespace costep::rpc::detail {

inline constexpr const char* kNoGradients =
    "DistributedOptimizer changed nothing, as the context has no gradient for "
    "any of its parameters; run the forward pass inside the context, and the "
    "distributed backward pass before the step";

/// The trainer's side of a DistributedOptimizer, in both languages: one
/// optimizer on each owner of the parameters. Each operation runs on all owners
/// at once, waits for every one, and reports each that failed.
class Owners {
 public:
  using Settings = std::vector<GroupSettings>;
  using Nodes = checkpoint::detail::Json::Array;

  /// Makes the optimizers. `blueprint` is that of the whole.
  explicit Owners(Blueprint blueprint);

  /// The norm is over all owners. It is skipped if none had a gradient, which
  /// callers report with kNoGradients.
  StepResult step(uint64_t context_id, const Settings& settings) const;

  void zero_grad(uint64_t context_id) const;

  /// Each parameter's state, group after group.
  std::vector<NamedTensors> state() const;

  /// Has each owner write its parameters' states to a checkpoint, and returns
  /// their nodes.
  Nodes save(const std::string& path, checkpoint::detail::Writer& writer) const;

  /// Has each owner read its parameters' states. Not all or nothing: call it on
  /// new optimizers.
  void load(const Nodes& states,
            const checkpoint::detail::Reader& reader) const;

  /// The pickled default options of a Python optimizer.
  const std::string& defaults() const { return defaults_; }

 private:
  struct Owner {
    OwnedRef optimizer;
    std::vector<size_t> positions;  // Of its parameters, among all.
  };

  template <class Result, class... Args>
  std::vector<Future<Result>> on_each(const char* action, const char* function,
                                      const Args&... args) const;

  Core& core() const { return owners_[0].optimizer.reference()->core(); }

  std::vector<Owner> owners_;
  size_t size_ = 0;
  std::string defaults_;
};

}  // namespace costep::rpc::detail
