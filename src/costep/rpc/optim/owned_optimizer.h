#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "costep/checkpoint/value.h"
#include "costep/optim/param_state.h"
#include "costep/rpc/autograd/weights.h"
#include "costep/rpc/functions.h"
#include "costep/rpc/rref.h"

namespace costep::rpc::detail {

template <>
struct Codec<OptionValue> {
  static void pack(Packer& out, const OptionValue& value);
  static OptionValue unpack(Unpacker& in);
};

/// The rule and options of a parameter group. They travel with each step.
struct GroupSettings {
  std::string rule;  ///< Empty for a Python optimizer.
  OptionMap options;
  std::string pickle;  ///< The class and options of a Python optimizer.

  auto fields() { return std::tie(rule, options, pickle); }
};

/// All that an owner needs to make its optimizer.
struct Blueprint {
  std::vector<std::vector<RRef<at::Tensor>>> params;  ///< By group; some empty.
  std::vector<GroupSettings> settings;
  std::vector<NamedTensors> states;  ///< By parameter; none for a fresh start.
  bool hogwild = false;

  auto fields() { return std::tie(params, settings, states, hogwild); }
};

/// The part of a DistributedOptimizer that is on one owner. This class has the
/// locking, and a subclass the rule. Use it without the GIL.
///
/// A step takes three locks, in this order: the worker's WeightsLock, against
/// forward and backward passes; its own mutex, for the optimizer's state; and
/// each Weight's, against other trainers' optimizers. Hogwild skips the first,
/// and for costep's rules the last.
class OwnedOptimizer {
 public:
  using Settings = std::vector<GroupSettings>;
  using Tensors = std::vector<at::Tensor>;

  OwnedOptimizer(const OwnedOptimizer&) = delete;
  OwnedOptimizer& operator=(const OwnedOptimizer&) = delete;
  virtual ~OwnedOptimizer() = default;

  /// The squared norm of the context's gradients in the groups that clip.
  double squared_norm(uint64_t context_id, const Settings& settings);

  /// False, having done nothing, if the context has no gradient for these
  /// parameters.
  bool step(uint64_t context_id, const Settings& settings,
            std::optional<double> grad_norm);

  void zero_grad(uint64_t context_id);

  /// A copy of each parameter's state.
  std::vector<NamedTensors> state();

  /// Serve the requests of checkpoint/remote.h, for each parameter's state.
  std::string save(const std::string& request);
  void load(const std::string& request);

 protected:
  /// Waits for the parameters. With `always_locks`, updates of one parameter
  /// exclude each other even in hogwild.
  OwnedOptimizer(Core& core, const Blueprint& blueprint, bool always_locks);

  /// The parameters, by group.
  const std::vector<Tensors>& groups() const { return groups_; }

 private:
  // The calls of these never overlap.
  virtual double measure(const Settings& settings, const Tensors& grads) = 0;
  virtual void apply(const Settings& settings, const Tensors& grads,
                     std::optional<double> grad_norm) = 0;
  virtual std::vector<NamedTensors> copy_state() = 0;

  // A copy of the state as a checkpoint has it, and the reverse.
  virtual checkpoint::Value::List export_state() = 0;
  virtual void import_state(const checkpoint::Value::List& states) = 0;

  /// Empty if the context has none for these parameters.
  Tensors gradients(uint64_t context_id) const;
  void follow_moves(uint64_t now);
  std::vector<Weight*> weights_to_update(const Tensors& grads);

  Core& core_;
  const bool hogwild_;
  const bool locks_;
  std::vector<Tensors> groups_;
  Tensors params_;
  std::vector<std::shared_ptr<Weight>> weights_;
  std::mutex mutex_;
};

using OwnedRef = RRef<std::shared_ptr<OwnedOptimizer>>;

/// Takes a Blueprint and returns an OwnedRef and a string, which for a Python
/// optimizer is the pickle of its default options.
inline constexpr const char* kMakeOptimizer = "costep::make_optimizer";
inline constexpr const char* kMakePythonOptimizer =
    "costep::make_python_optimizer";

/// The methods of an OwnedRef.
inline constexpr const char* kSquaredNorm = "costep::squared_norm";
inline constexpr const char* kStep = "costep::step";
inline constexpr const char* kZeroGrad = "costep::zero_grad";
inline constexpr const char* kState = "costep::optimizer_state";
inline constexpr const char* kSaveState = "costep::save_optimizer";
inline constexpr const char* kLoadState = "costep::load_optimizer";

void add_optimizer_builtins(Functions& functions);

}  // namespace costep::rpc::detail
