#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "costep/comm/group.h"
#include "costep/optim/optimizer.h"

namespace costep {

/// The options of DistributedDataParallel.
struct DataParallelOptions {
  /// The size at which a bucket of gradients is closed, in MiB.
  double bucket_cap_mb = 25;

  /// Copies rank 0's buffers to the others before each step's first forward.
  bool broadcast_buffers = true;
};

/// The options of fuse_optimizer().
struct FuseOptions {
  /// Updates bucket by bucket while backward() runs, and leaves no `.grad`.
  /// step() must still follow. Accumulate under no_sync(), and set the rate
  /// before backward(); clipping and loss scaling are refused.
  bool in_backward = false;
};

namespace detail {
class Reducer;
}

/// While it lives, backward passes accumulate gradients on this rank alone.
class [[nodiscard]] NoSync {
 public:
  explicit NoSync(std::shared_ptr<detail::Reducer> reducer);
  NoSync(const NoSync&) = delete;
  NoSync& operator=(const NoSync&) = delete;
  ~NoSync();

 private:
  std::shared_ptr<detail::Reducer> reducer_;
};

namespace detail {

/// The part of DistributedDataParallel that does not depend on the module's
/// type.
class DataParallel {
 public:
  using TensorsByName = std::vector<std::pair<std::string, at::Tensor>>;

  DataParallel(const TensorsByName& params, const TensorsByName& buffers,
               const Group& group, const DataParallelOptions& options);

  void before_forward();
  void fuse_optimizer(Optimizer& optimizer, const FuseOptions& options);
  NoSync no_sync() const { return NoSync(reducer_); }

 private:
  std::shared_ptr<Reducer> reducer_;
  std::vector<at::Tensor> buffers_;   // that forward broadcasts
  std::int64_t buffers_sent_at_ = 0;  // the reducer's count of passes
};

}  // namespace detail

/// Keeps the replicas of a torch::nn module alike. It starts them from rank 0's
/// weights, and averages gradients over the ranks while backward() runs. A
/// parameter that only some ranks use counts as having a zero gradient on the
/// others. `Module` is a module holder, or a shared pointer to a module.
///
///     DistributedDataParallel ddp(net, world);
///     loss(ddp(x), y).backward();
template <class Module>
class DistributedDataParallel {
 public:
  /// Every rank calls this. If their models differ, all are told where.
  DistributedDataParallel(Module module, const Group& group,
                          const DataParallelOptions& options = {})
      : module_(std::move(module)),
        parallel_(module_->named_parameters().pairs(),
                  module_->named_buffers().pairs(), group, options) {}

  /// Calls the module's forward().
  template <class... Inputs>
  decltype(auto) operator()(Inputs&&... inputs) {
    parallel_.before_forward();
    return module_->forward(std::forward<Inputs>(inputs)...);
  }

  Module& module() { return module_; }

  /// Moves the optimizer's update into the reduction, for as long as the
  /// optimizer lives: each rank averages, updates and publishes its own shard,
  /// and keeps only that shard's state. Every rank calls this, and each step().
  /// `.grad` then holds this rank's own gradient, and must not be edited.
  void fuse_optimizer(Optimizer& optimizer, const FuseOptions& options = {}) {
    parallel_.fuse_optimizer(optimizer, options);
  }

  /// Suspends the averaging: `const auto guard = ddp.no_sync();`.
  NoSync no_sync() const { return parallel_.no_sync(); }

 private:
  Module module_;
  detail::DataParallel parallel_;
};

}  // namespace costep
