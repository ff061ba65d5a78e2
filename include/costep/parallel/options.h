#pragma once

#include <optional>
#include <vector>

namespace costep {

class Optimizer;

/// The options of DistributedDataParallel.
struct DataParallelOptions {
  /// The size at which a bucket of gradients is closed, in MiB. By default the
  /// sizes follow from the model and from where the ranks run.
  std::optional<double> bucket_cap_mb;

  /// Copies rank 0's buffers to the others, at the start and at the end of each
  /// synchronised backward pass.
  bool broadcast_buffers = true;

  /// Starts every replica from rank 0's weights.
  bool init_sync = true;

  /// Makes `.grad` a view of its bucket, which saves a copy and its memory. The
  /// next pass then overwrites it, even after zero_grad().
  bool gradient_as_bucket_view = false;

  /// Matters only with a communication hook of your own: a parameter that no
  /// rank has used then has no gradient, instead of zeros.
  bool find_unused_parameters = false;

  /// Compares a part of the ranks' weights in each step, and all of them in
  /// checkpoint::save, and throws if they differ.
  bool check_replicas = true;

  /// Matters only under NCCL, if backward makes collective calls of its own: it
  /// promises that all ranks run the same graph. Without it, gradients are then
  /// sent after backward, lest ranks launch calls in different orders.
  bool static_graph = false;
};

/// The options of fuse_optimizer().
struct FuseOptions {
  /// Updates bucket by bucket while backward() runs, which implies
  /// `shard_gradients`. step() must still follow. Accumulate under no_sync(),
  /// and set the rate before backward(); clipping and loss scaling are refused.
  bool in_backward = false;

  /// Reduce-scatters the gradients, and divides the state among all ranks. No
  /// rank then has the whole average, so any use of the values in `.grad`
  /// throws. Clip with `max_grad_norm`; state_dict() needs
  /// consolidate_state_dict() first.
  bool shard_gradients = false;
};

/// The options of join().
struct JoinOptions {
  /// Whether gradients are divided by the number of all ranks, or of those that
  /// still have inputs.
  bool divide_by_initial_world_size = true;

  /// Throws a UsageError on every rank as soon as one is out of inputs. A model
  /// with collectives of its own needs this.
  bool throw_on_early_termination = false;

  /// Each ZeroRedundancyOptimizer that the loop steps. A rank without inputs
  /// goes on updating its shards of those. One that is left out, or that runs a
  /// LibTorch optimizer, throws a UsageError on every rank once one is out.
  std::vector<Optimizer*> optimizers = {};
};

}  // namespace costep
