#include "costep/averaging/hook.h"

#include "costep/comm/group_state.h"
#include "costep/parallel/agreement.h"

namespace costep {

detail::HookSchedule::HookSchedule(const Group& group, Group subgroup,
                                   std::int64_t start_iter,
                                   bool post_local_gradient_allreduce)
    : size_(group.size()), start_iter_(start_iter) {
  const char* within = subgroup.is_member() ? "a given subgroup" : "the host";
  detail::require_agreement(
      group, "the ranks' post-local SGD schedules differ",
      {c10::str("a start at step ", start_iter),
       c10::str("gradients averaged within ",
                post_local_gradient_allreduce ? within : "no group")});
  if (start_iter < 0) {
    detail::refuse("local SGD cannot start at a negative step, ", start_iter);
  }
  if (post_local_gradient_allreduce) {
    subgroup_ =
        subgroup.is_member() ? std::move(subgroup) : group.split_by_host();
  }
}

void detail::HookSchedule::duplicate_subgroup() {
  subgroup_ = subgroup_.duplicate();
  state_of(subgroup_).carries_gradients = true;
}

void detail::HookSchedule::follow(
    std::shared_ptr<const ModelAverager> averager) {
  if (!averager) {
    detail::refuse("the averager is null");
  }
  check_warmup(averager->warmup_steps());
  averager_ = std::move(averager);
}

void detail::HookSchedule::check_warmup(std::int64_t warmup_steps) const {
  if (warmup_steps != start_iter_) {
    detail::refuse("the gradient hook starts local SGD at step ", start_iter_,
                   ", but the averager's warmup_steps is ", warmup_steps,
                   "; post_local_sgd() takes the warm-up once");
  }
}

std::int64_t detail::HookSchedule::iter() const {
  return std::min(averager_ ? averager_->steps() : iter_.load(), start_iter_);
}

void detail::HookSchedule::set_iter(std::int64_t iter) {
  if (averager_) {
    detail::refuse("this hook follows an averager; set the step of that");
  }
  if (iter < 0) {
    detail::refuse("a hook's count cannot be negative, but is ", iter);
  }
  iter_ = iter;
}

Group detail::HookSchedule::next_group(const Group& all, bool is_last) {
  if (all.size() != size_) {
    detail::refuse("the PostLocalSGDState is for ", size_,
                   " ranks, but the model is replicated on ", all.size());
  }
  const Group& group = iter() < start_iter_ ? all : subgroup_;
  iter_ += is_last ? 1 : 0;
  return group.is_member() && group.size() > 1 ? group : Group();
}

// The hook runs on the reducer's thread, beside the caller's own calls.
PostLocalSGDState::PostLocalSGDState(const Group& group, const Group& subgroup,
                                     std::int64_t start_iter,
                                     bool post_local_gradient_allreduce)
    : HookSchedule(group, subgroup, start_iter, post_local_gradient_allreduce) {
  if (post_local_gradient_allreduce && subgroup.is_member()) {
    duplicate_subgroup();
  }
}

CommHook post_localSGD_hook(std::shared_ptr<PostLocalSGDState> state) {
  if (!state) {
    detail::refuse("the PostLocalSGDState is null");
  }
  return [state = std::move(state)](const GradBucket& bucket,
                                    const Group& channel) {
    const Group group = state->next_group(channel, bucket.is_last);
    if (group.is_member()) {
      group.all_reduce(bucket.buffer, ReduceOp::kAvg);
    }
  };
}

}  // namespace costep
