// The reducer during a backward pass.

#include <c10/util/ScopeExit.h>

#include "costep/parallel/ddp/reducer.h"

namespace costep::detail {

void Reducer::before_gradient() {
  averaged_ = false;
  if (!std::exchange(has_gradient_, true)) {
    onto_gradients_ = has_gradients();
  }
  for_each_destination([](Destination& each) { each.before_gradient(); });
}

void Reducer::begin_pass() {
  complete_failed_pass();
  // As in PyTorch the forward pass decides. Where that says nothing, or two of
  // them differ, no_sync() must hold now for the gradients to stay local.
  const std::optional<bool> last = std::exchange(last_forward_syncs_, {});
  const bool any = std::exchange(any_forward_syncs_, false);
  local_ = !last.value_or(false) && (suspended_ != 0 || (!any && last));
  has_forward_ = last.has_value();
  any_had_forward_ |= has_forward_;
  deferred_ = !local_ && defers_pass();
  if (!deferred_) {
    refuse_unfrozen();
  }
  steps_without_pass_ = 0;
  open_pass(!local_ && !deferred_);
}

void Reducer::flush() {
  local_ = deferred_ = false;
  open_pass(/*synchronised=*/true, /*is_flush=*/true);
  end_pass();
}

void Reducer::open_pass(bool synchronised, bool is_flush) {
  pass_ = {.is_flush = is_flush};
  averaged_ = finishing_ = false;
  if (synchronised) {
    pass_.quorum = joiner_.announce(kPassNames[is_flush]);
  }
  for_each_destination([&](Destination& each) { each.begin_pass(pass_); });
  if (synchronised) {
    seen_.assign(model_.trainables.size(), {});
    turn_ = 0;
    launches_before_ = model_.other_launches ? model_.other_launches() : 0;
    if (!learning_) {
      start_filling();
    }
  }
}

void Reducer::start_filling() {
  lay_out();
  collected_.assign(model_.trainables.size(), false);
  progress_.clear();
  for (const auto& bucket : buckets_) {
    progress_.push_back({bucket->members.size()});
  }
  launched_ = 0;
}

void Reducer::gradient_ready(std::size_t index, bool /*again*/) {
  if (!pass_.quorum) {
    return;
  }
  const Trainable& trainable = model_.trainables[index];
  if (!trainable.param.grad().defined()) {
    refuse("a hook took the gradient of '", trainable.name,
           "' before it could be averaged; to update in backward, use costep's "
           "apply_optimizer_in_backward before wrapping the model");
  }
  seen_[index] = {++turn_, seen_[index].count + 1};
  if (learning_ || seen_[index].count < expected_[index].count) {
    return;
  }
  const auto [bucket, member] = places_[index];
  if (progress_[bucket].in_flight) {
    refuse("'", trainable.name,
           "' received a second gradient after its first had been sent, as a "
           "weight does that reentrant checkpointing shares more often than in "
           "the first pass; use non-reentrant checkpointing");
  }
  buckets_[bucket]->collect(member);
  if (!collected_[index]) {
    collected_[index] = true;
    --progress_[bucket].missing;
    if (progress_[launched_].missing == 0 && !shares_nccl()) {
      launch_ready();
    }
  }
}

/// Whether backward has ever called NCCL itself. Ranks must launch calls in one
/// order, whatever the communicator. A rank that lacks a gradient would launch
/// its bucket later than the others do, so all then wait for the end of the
/// pass.
bool Reducer::shares_nccl() {
  return shares_nccl_ =
             shares_nccl_ || (model_.other_launches &&
                              model_.other_launches() != launches_before_);
}

void Reducer::launch_ready() {
  // The last bucket to fill has nothing to overlap with, so end_pass() reduces
  // it on this thread, with those that are reduced in place.
  for (; launched_ + 1 < buckets_.size() && progress_[launched_].missing == 0 &&
         buckets_[launched_ + 1]->kind != Bucket::Kind::kInPlace;
       ++launched_) {
    const std::shared_ptr<Bucket>& bucket = buckets_[launched_];
    const auto destination = destination_of(*bucket);
    bucket->post_flags();
    if (destination->take(*bucket)) {
      communicating_ = progress_[launched_].in_flight = true;
      works_.push_back(channel_.async(
          [destination, bucket](const Group& channel) {
            destination->reduce(*bucket, channel);
          },
          {bucket->data, bucket->alone}));
    }
  }
}

void Reducer::end_pass() {
  if (pass_.quorum) {
    blame_uneven_inputs([&] { finish_pass(); });
    ++passes_;
    averaged_ = !has_hook();
  }
  for_each_destination([](Destination& each) { each.end_pass(); });
  if (std::exchange(has_gradient_, false)) {
    count_pass();
  }
}

void Reducer::finish_pass() {
  finishing_ = true;
  shares_nccl();
  if (learning_) {
    agree_on_arrivals(channel_, pass_.quorum->root, seen_, model_.trainables);
    expected_ = seen_;
    learning_ = pass_.is_flush;
    buckets_.clear();
    start_filling();
  }
  for (const auto& bucket : buckets_) {
    for (std::size_t m = 0; m < bucket->members.size(); ++m) {
      if (!collected_[bucket->members[m].index]) {
        bucket->collect(m);
      }
    }
    progress_[bucket->index].missing = 0;
    launch_ready();
  }
  const bool sends_buffers = broadcasts_buffers_ && layout_.stamped;
  TensorsByName buffers = sends_buffers ? model_.buffers() : TensorsByName();
  if (layout_.stamped) {
    write_stamp(stamp(buffers), buckets_.back()->flags, buckets_.back()->one);
  }
  reduce_remaining(/*wanted=*/true);
  if (agreement(kPassField) == Agreement::kDifferent) {
    fail(
        "the ranks are out of step: they are not in the same backward pass. "
        "One has skipped a pass or run one more, has taken another number of "
        "steps, or has had a pass fail. Each rank's loss must reach a "
        "parameter, so in place of a constant use the output times 0; and run "
        "passes of one rank alone under no_sync()");
  }
  for (const auto& bucket : buckets_) {
    destination_of(*bucket)->finish(*bucket);
  }
  communicating_ = false;
  steps_.clear();
  if (sends_buffers) {
    detail::broadcast_buffers(channel_, std::move(buffers), pass_.quorum->root,
                              agreement(kBuffersField) == Agreement::kSame);
  } else {
    broadcast_buffers(pass_.quorum->root);
  }
  if (layout_.stamped) {
    check_.conclude(channel_, agreement(kWeightsField));
  } else if (!has_hook()) {
    check_.conclude_occasionally(channel_,
                                 pass_.quorum->full && checks_replicas());
  }
}

void Reducer::reduce_remaining(bool wanted) {
  // What starts in take() need not wait for the earlier buckets.
  Buckets leaving;
  for (const auto& bucket : std::span(buckets_).subspan(launched_)) {
    if (!wanted) {
      bucket->collect_nothing();
    }
    bucket->post_flags();
    if (destination_of(*bucket)->take(*bucket)) {
      leaving.push_back(bucket);
      communicating_ = true;
    }
  }
  for (const auto& bucket : buckets_) {
    destination_of(*bucket)->receive(*bucket, wanted);
  }
  for (const Work& work : std::exchange(works_, {})) {
    work.wait();
  }
  for (const auto& bucket : leaving) {
    destination_of(*bucket)->reduce(*bucket, channel_);
  }
}

Agreement Reducer::agreement(StampField field) const {
  const Bucket& last = *buckets_.back();
  return layout_.stamped
             ? read_stamp(field, destination_of(last)->flags_of(last))
             : Agreement::kAllAbstain;
}

/// The peers may be waiting for this pass's other buckets. It sends them, with
/// a stamp that only another failed pass has, and uses none of the results.
void Reducer::complete_failed_pass() {
  if (!communicating_) {
    return;
  }
  // A `.grad` that lies in its bucket would get those results.
  bool can =
      layout_.stamped && !finishing_ && !(layout_.lends && has_gradients());
  for_each_destination([&](Destination& each) { can &= each.can_drop_pass(); });
  if (!can) {
    fail(kStranded);
  }
  finishing_ = true;
  write_stamp({~std::uint32_t{0}}, buckets_.back()->flags,
              buckets_.back()->one);
  reduce_remaining(/*wanted=*/false);
  if (agreement(kPassField) == Agreement::kDifferent) {
    fail(kStranded);
  }
  communicating_ = false;
}

void Reducer::broadcast_buffers(int root) {
  if (broadcasts_buffers_) {
    TensorsByName buffers = model_.buffers();
    had_buffers_ |= !buffers.empty();
    if (had_buffers_) {  // or else the ranks need not meet
      detail::broadcast_buffers(channel_, std::move(buffers), root, false);
    }
  }
}

void Reducer::end_pass_apart(Swap swap) {
  const std::scoped_lock lock(apart_);
  std::vector<at::Tensor> own;
  for (const Trainable& trainable : model_.trainables) {
    own.push_back(std::exchange(trainable.param.mutable_grad(),
                                swap(trainable.param, {})));
    if (layout_.lends && own.back().defined()) {
      own.back() = own.back().clone();
    }
  }
  const auto give_back = c10::make_scope_exit([&] {
    for (std::size_t i = 0; i < own.size(); ++i) {
      const at::Tensor& param = model_.trainables[i].param;
      const at::Tensor grad = std::exchange(param.mutable_grad(), own[i]);
      swap(param, layout_.lends && grad.defined() ? grad.clone() : grad);
    }
  });
  trains_bare_ = true;  // no step follows on this rank
  begin_pass();
  end_pass();
  averaged_ = false;
  accumulated_ = 0;
}

}  // namespace costep::detail
