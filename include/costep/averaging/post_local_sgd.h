#pragma once

#include "costep/averaging/hook.h"
#include "costep/averaging/optimizer.h"
#include "costep/parallel/data_parallel.h"

namespace costep {

/// The options of post_local_sgd().
struct PostLocalSGDOptions {
  /// The ranks that still average gradients after the warm-up; by default those
  /// of this host.
  Group subgroup;

  /// Without this, none do.
  bool post_local_gradient_allreduce = true;

  bool average_buffers = true;
  bool average_state = false;
};

/// Registers the gradient hook on `ddp`, with the averager's warm-up, and
/// returns `optimizer`, wrapped. `ddp` stops broadcasting buffers, for which
/// all ranks would meet at every step. Every rank calls this. The optimizer
/// must have all trainable parameters, and the averager the ranks of `ddp`.
///
///     auto optimizer = post_local_sgd(
///         ddp, inner, std::make_shared<PeriodicModelAverager>(4, 100, world));
template <class Module>
[[nodiscard]] PostLocalSGDOptimizer post_local_sgd(
    DistributedDataParallel<Module>& ddp, auto& optimizer,
    const std::shared_ptr<ModelAverager>& averager,
    const PostLocalSGDOptions& setup = {}) {
  PostLocalSGDOptimizerOptions options{.average_state = setup.average_state};
  if (setup.average_buffers) {
    options.buffers =
        detail::tensors_in(detail::named_buffers_of(ddp.module()));
  }
  PostLocalSGDOptimizer wrapped(optimizer, averager, options);
  detail::require_whole_model(detail::named_parameters_of(ddp.module()),
                              wrapped.parameters());
  const auto state = std::make_shared<PostLocalSGDState>(
      averager->group(), setup.subgroup, averager->warmup_steps(),
      setup.post_local_gradient_allreduce);
  state->follow(averager);
  ddp.register_comm_hook(post_localSGD_hook(state));
  ddp.set_broadcast_buffers(false);
  return wrapped;
}

}  // namespace costep
