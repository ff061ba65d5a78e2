#pragma once

#include "costep/checkpoint/parts/part.h"
#include "costep/optim/core.h"

namespace costep::checkpoint::detail {

using costep::detail::OptimizerCore;

/// An optimizer without its parameters' state.
struct Outline {
  struct Group {
    std::string rule;
    Value::Dict options;
    std::vector<at::Tensor> params;  ///< undefined where they are remote
  };

  std::vector<Group> groups;

  /// Whatever else a Python optimizer has in its state dict.
  Value extra;

  bool has_new_gradients = false;  ///< as in OptimizerCore
};

/// A saved optimizer, in the order of the present one.
struct SavedOptimizer {
  std::vector<Value> options;  ///< by group
  Json::Array states;          ///< by parameter, and not yet read
  Value::List params;          ///< the present ones, which divide their states
  Value extra;
};

/// Stores every kind of optimizer alike, so that each can load the others.
/// Saved parameters are matched by their names in the models of the state, and
/// by position where they have none.
class OptimizerPart : public Part {
 public:
  void survey(const std::string& path, std::optional<OnResize> policy,
              Survey& found) final;
  Json save(const std::string& path, Saving& saving) final;
  void load(const Json& node, Loading& loading) final;

 private:
  virtual Outline outline() = 0;

  /// The core that has the state, if one does. It replaces save_states().
  virtual std::shared_ptr<OptimizerCore> core() const { return nullptr; }

  /// A node for each parameter, whose path is its index under `path`. It comes
  /// before outline(), and may be "absent" for one that another rank updates.
  virtual Json::Array save_states(const std::string& /*path*/,
                                  Writer& /*writer*/) {
    return {};
  }

  virtual Change prepare(const SavedOptimizer& saved, Reader& reader) = 0;
};

// For optimizers that run costep's rules.

Outline::Group outline_of(const ParamGroup& group);

/// `groups` with the saved options that their rules know.
std::vector<ParamGroup> with_options(std::vector<ParamGroup> groups,
                                     const std::vector<Value>& options);

/// One parameter's saved state, which may have come from torch.optim.
NamedTensors named_tensors(const Value& state);

Json::Array save_core(OptimizerCore& core, const std::string& path,
                      Writer& writer, bool is_divided);
Change prepare_core(const std::shared_ptr<OptimizerCore>& core,
                    const SavedOptimizer& saved, Reader& reader);

}  // namespace costep::checkpoint::detail
