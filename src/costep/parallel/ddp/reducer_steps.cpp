// What the reducer makes of the optimizers' steps.
//
// Steps give a pass its identity: the ranks compare how many they have taken
// since the last pass, so a rank that skips a pass is found out in its next.
//
// They also tell training from inspection. A pass that has not gone through the
// wrapper may be one rank's saliency map, which must not wait for the others.
// So it is *deferred*: it is averaged only if a step is about to use its
// gradients. From then on the model is known to be trained that way, and such
// passes are averaged as they run.

#include <ATen/ops/from_blob.h>

#include "costep/parallel/ddp/reducer.h"

namespace costep::detail {

namespace {

constexpr const char* kBareTraining =
    "the gradients of a pass through the wrapper's .module have been used "
    "before step() could average them; call the wrapper itself for passes that "
    "train";

}  // namespace

Reducer::Versions Reducer::versions() const {
  Versions sum;
  for (const Trainable& each : model_.trainables) {
    const at::Tensor& grad = each.param.grad();
    sum.weights += each.param._version();
    sum.gradients +=
        grad.defined() && !grad.is_inference() ? grad._version() : 0;
  }
  return sum;
}

void Reducer::refuse_unfrozen() const {
  if (has_unfrozen()) {
    refuse(
        "a parameter has been unfrozen, and this pass has not gone through the "
        "wrapper's forward(), which takes such changes in");
  }
}

void Reducer::count_pass() {
  if (!deferred_) {
    bare_updates_ = 0;
    if (!onto_gradients_) {
      accumulated_ = 1;
    } else if (accumulated_ > 0 || local_) {
      ++accumulated_;
    }
    return;
  }
  // Weights that keep changing between deferred passes are trained by hand.
  constexpr int kPatience = 4;
  const Versions before = std::exchange(when_deferred_, versions());
  if (before.weights != when_deferred_.weights &&
      ++bare_updates_ >= kPatience) {
    refuse(kBareTraining);
  }
}

bool Reducer::defers_pass() const {
  return !has_forward_ && any_had_forward_ && !trains_bare_ && !in_step_ &&
         !steps_.empty() && !pass_is_older_than(mark_);
}

Stamp Reducer::stamp(const TensorsByName& buffers) const {
  Stamp stamp;
  if (pass_.quorum->here) {
    std::uint32_t most = 0;
    for (const auto& [optimizer, count] : steps_) {
      most = std::max(most, model_.checks_replicas ? count : 0);
    }
    stamp[kPassField] = 2 * most + (passes_ == 0 && has_forward_ ? 1 : 0);
  }
  if (pass_.quorum->full && checks_replicas()) {
    stamp[kWeightsField] = check_.digest();
  }
  stamp[kBuffersField] = outline_of(buffers);
  return stamp;
}

void Reducer::before_step() {
  if (in_backward()) {
    return;
  }
  settle();
  if (std::exchange(deferred_, false) && has_gradients()) {
    if (versions().gradients != when_deferred_.gradients) {
      refuse(kBareTraining);
    }
    refuse_unfrozen();
    trains_bare_ = true;
    flush();
  }
  in_step_ = true;
  if (!checks_replicas()) {
    return;
  }
  check_.observe(ReplicaCheck::Moment::kBeforeStep);
  // Gradients that come from autograd.grad leave no pass to carry the check.
  constexpr std::int64_t kPatience = 100;
  if ((last_forward_syncs_ || !local_) && !joiner_.options.enabled &&
      ++steps_without_pass_ % kPatience == 0) {
    if (const auto error = compare_weights(channel_, model_.trainables)) {
      refuse(*error);
    }
  }
}

void Reducer::after_step(const void* optimizer) {
  if (!in_backward()) {
    steps_[optimizer] += local_ ? 0 : 1;  // local steps are a rank's own affair
    mark_ = graph_mark();
    in_step_ = false;
    if (accumulated_ > 0) {
      accumulates_ = std::exchange(accumulated_, 0);
    }
    bare_updates_ = 0;
    if (checks_replicas()) {
      check_.observe(ReplicaCheck::Moment::kAfterStep);
    }
  }
}

double Reducer::mean_loss(double loss) {
  constexpr const char* kCause =
      "LBFGS needs all ranks to have the same loss and gradients, ";
  if (has_hook()) {
    refuse(kCause, "so it does not go with local SGD or a hook of your own");
  }
  if (pass_.quorum && !pass_.quorum->full) {
    fail(c10::str(kCause, "but a rank has run out of inputs"));
  }
  if (pass_.quorum) {
    channel_.all_reduce(at::from_blob(&loss, {1}, at::kDouble), ReduceOp::kAvg);
  }
  return loss;
}

void Reducer::restart_counting() {
  steps_.clear();
  check_.forget();
}

bool Reducer::has_unused_gradients() const {
  // Other gradients are left over, as in a GAN's critic or after a skipped
  // step.
  return has_unattended() ||
         (accumulated_ > 0 && (local_ || accumulated_ < accumulates_));
}

std::int64_t Reducer::replica_set(const at::Tensor& param) const {
  const auto is_it = [&](const Trainable& each) {
    return each.param.is_same(param);
  };
  return checks_replicas() && !local_ &&
                 (find(param) != nullptr ||
                  std::ranges::any_of(model_.frozen, is_it))
             ? replica_set_
             : 0;
}

}  // namespace costep::detail
