#pragma once

#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "costep/comm/group.h"
#include "costep/optim/optimizer.h"
#include "costep/parallel/comm_hook.h"
#include "costep/parallel/options.h"

namespace costep::detail {

class Reducer;

/// The part of DistributedDataParallel that does not depend on the module's
/// type or language.
class Replica {
 public:
  using TensorsByName = std::vector<std::pair<std::string, at::Tensor>>;

  struct Model {
    const void* module;  ///< tells whether another wrapper has the same one
    TensorsByName params;
    TensorsByName buffers;  ///< those that start as rank 0's

    /// All the buffers, as they are at the time of the call.
    std::function<TensorsByName()> live_buffers;

    /// Parameters whose gradients will be sparse, should the first pass not
    /// show it.
    std::vector<at::Tensor> sparse = {};

    /// May replace an exception on its way out of backward().
    std::function<void()> translate_error = [] {};

    /// Counts this rank's calls to NCCL through groups that are not costep's.
    std::function<std::int64_t()> other_launches = [] { return 0; };
  };

  Replica(const Model& model, const Group& group,
          const DataParallelOptions& options);

  const std::shared_ptr<Reducer>& reducer() const { return reducer_; }
  const Group& group() const { return group_; }
  const DataParallelOptions& options() const { return options_; }

  /// Takes on the module's parameters as they are now. `sparse` is as in Model.
  void follow_module(const TensorsByName& params,
                     const std::vector<at::Tensor>& sparse = {});
  void before_forward();

  /// For a module in training mode.
  void after_forward();

  void fuse_optimizer(Optimizer& optimizer, const FuseOptions& options);
  void unfuse_optimizer(Optimizer& optimizer);
  void set_broadcast_buffers(bool on);
  void register_comm_hook(CommHook hook);
  void join(const std::function<void()>& loop, const JoinOptions& options);

  /// An idle rank's part in the next event of a join. False if all are idle.
  bool follow();

  /// Ends a join: copies the model of a rank that had inputs to the last.
  void end_join(bool had_last_inputs);

 private:
  std::shared_ptr<Reducer> reducer_;
  Group group_;
  DataParallelOptions options_;
  bool must_stay_even_ = false;  // in a join that throws
};

}  // namespace costep::detail
