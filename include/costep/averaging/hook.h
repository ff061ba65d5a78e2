#pragma once

#include <memory>

#include "costep/averaging/averager.h"
#include "costep/parallel/comm_hook.h"

namespace costep {
namespace detail {

/// The workings of a PostLocalSGDState, in either language.
class HookSchedule {
 public:
  HookSchedule(const Group& group, Group subgroup, std::int64_t start_iter,
               bool post_local_gradient_allreduce);

  void follow(std::shared_ptr<const ModelAverager> averager);

  /// Refuses an averager's warm-up that differs from `start_iter`.
  void check_warmup(std::int64_t warmup_steps) const;

  std::int64_t iter() const;
  void set_iter(std::int64_t iter);

  /// The ranks that average the next bucket, with `all` standing for `group`.
  /// There may be no such group. The last bucket counts a pass.
  Group next_group(const Group& all, bool is_last);

 protected:
  /// Moves the subgroup's calls to a channel of their own.
  void duplicate_subgroup();

 private:
  int size_;
  Group subgroup_;
  std::int64_t start_iter_;
  std::atomic<std::int64_t> iter_ = 0;
  std::shared_ptr<const ModelAverager> averager_;
};

}  // namespace detail

/// Says which ranks average their gradients: all of `group` for the first
/// `start_iter` steps, and from then on those of `subgroup`, or none without
/// `post_local_gradient_allreduce`. With `Group()` the subgroup is this host.
class PostLocalSGDState : private detail::HookSchedule {
 public:
  /// Every rank of `group` calls this, with the same schedule. The hook takes a
  /// channel of its own, so `subgroup` stays free for other calls in backward.
  PostLocalSGDState(const Group& group, const Group& subgroup,
                    std::int64_t start_iter,
                    bool post_local_gradient_allreduce = true);

  /// Takes an averager's count of steps in place of its own count of backward
  /// passes, so that there is one schedule to resume. Refuses another warm-up.
  using HookSchedule::follow;

  /// The steps so far, up to `start_iter`.
  using HookSchedule::iter;
  using HookSchedule::set_iter;

 private:
  friend CommHook post_localSGD_hook(std::shared_ptr<PostLocalSGDState> state);
};

/// For DistributedDataParallel::register_comm_hook().
CommHook post_localSGD_hook(std::shared_ptr<PostLocalSGDState> state);

}  // namespace costep
