// The reducer between passes: its destinations and its buckets.

#include "costep/parallel/ddp/reducer.h"

#include <ATen/Parallel.h>

#include <algorithm>

#include "costep/parallel/agreement.h"

namespace costep::detail {
namespace {

constexpr const char* kStranded =
    "a backward pass failed after some of its gradients had been sent, so the "
    "ranks of DistributedDataParallel are out of step";

constexpr const char* kHookExcluded =
    "shard_gradients and in_backward do their own reduction, so they cannot be "
    "combined with a communication hook other than bf16_compress_hook or "
    "fp16_compress_hook";

}  // namespace

Reducer::Reducer(Group channel, Model model, const LayoutOptions& options)
    : channel_(std::move(channel)),
      model_(std::move(model)),
      layout_(options),
      joiner_(channel_),
      unowned_(make_averager({})),
      destinations_{unowned_},
      expected_(model_.trainables.size()) {
  for (const Trainable& trainable : model_.trainables) {
    positions_.emplace(trainable.param.unsafeGetTensorImpl(),
                       positions_.size());
  }
}

Reducer::~Reducer() {
  if (communicating_) {
    channel_.abort(kStranded);  // or its thread would wait for the peers
  }
}

void Reducer::watch() {
  std::vector<at::Tensor> params;
  params.reserve(model_.trainables.size());
  for (const Trainable& trainable : model_.trainables) {
    params.push_back(trainable.param);
  }
  watch_.emplace(std::move(params), weak_from_this());
  // An idle rank repeats both with no gradients.
  for (const bool is_flush : {false, true}) {
    joiner_.enrol(&kPassNames[is_flush], kPassNames[is_flush], weak_from_this(),
                  [this, is_flush] {
                    drop_gradients();
                    open_pass(/*synchronised=*/true, is_flush);
                    end_pass();
                  });
  }
}

const Trainable* Reducer::find(const at::Tensor& param) const {
  const auto at = positions_.find(param.unsafeGetTensorImpl());
  return at == positions_.end() ? nullptr : &model_.trainables[at->second];
}

void Reducer::require_plain_averaging() const {
  if (compression_ || has_hook()) {
    refuse("register_comm_hook can be called only once");
  }
}

void Reducer::compress(Compression compression) {
  require_plain_averaging();
  compression_ = compression;
  destinations_[0] = unowned_ = make_averager(compression);
  buckets_.clear();
}

void Reducer::set_hook(std::shared_ptr<Destination> hooked) {
  require_plain_averaging();
  if (!serves_passes_apart()) {
    refuse(kHookExcluded);
  }
  layout_.packed = true;
  destinations_[0] = unowned_ = std::move(hooked);
  buckets_.clear();
}

void Reducer::require_no_hook() const {
  if (has_hook()) {
    refuse(kHookExcluded);
  }
}

bool Reducer::has_unattended() const {
  bool found = false;
  for_each_destination(
      [&](const Destination& each) { found |= each.is_unattended(); });
  return found;
}

bool Reducer::serves_passes_apart() const {
  return std::all_of(destinations_.begin() + 1, destinations_.end(),
                     [](const auto& weak) { return weak.expired(); });
}

std::size_t Reducer::assign(at::TensorList params,
                            const std::shared_ptr<Destination>& destination) {
  for (const at::Tensor& param : params) {
    model_.trainables[positions_.at(param.unsafeGetTensorImpl())].owner =
        destinations_.size();
  }
  destinations_.emplace_back(destination);
  buckets_.clear();
  return destinations_.size() - 1;
}

std::shared_ptr<Destination> Reducer::destination_of(
    const Bucket& bucket) const {
  const auto destination = destinations_[bucket.owner()].lock();
  return destination ? destination : unowned_;
}

void Reducer::for_each_destination(
    c10::function_ref<void(Destination&)> visit) const {
  for (const auto& weak : destinations_) {
    if (const auto destination = weak.lock()) {
      visit(*destination);
    }
  }
}

void Reducer::lay_out() {
  const auto is_orphan = [&](const auto& bucket) {
    return destinations_[bucket->owner()].expired();
  };
  if (!buckets_.empty() && std::ranges::none_of(buckets_, is_orphan)) {
    return;
  }
  std::vector<std::string> lines{
      has_hook() ? "a hook" : "no hook",
      compression_ ? c10::str("compression to ", *compression_)
                   : "no compression"};
  for (Trainable& trainable : model_.trainables) {
    if (is_assigned(trainable)) {
      lines.push_back(c10::str("'", trainable.name, "' sharded"));
    } else {
      trainable.owner = 0;
    }
  }
  require_agreement(
      channel_, "the ranks would reduce their gradients differently", lines);
  // Copies into buckets and back take longer than to reduce through the cache,
  // unless several threads make them.
  layout_.in_place =
      channel_.shares_memory() && !layout_.lends && !has_hook() &&
      !compression_ &&
      std::ranges::max(gather_numbers(channel_, at::get_num_threads())) == 1;
  buckets_ = make_buckets(channel_, model_.trainables, expected_, layout_);
  places_.resize(model_.trainables.size());
  std::vector<Buckets> owned(destinations_.size());
  for (const auto& bucket : buckets_) {
    owned[bucket->owner()].push_back(bucket);
    for (std::size_t m = 0; m < bucket->members.size(); ++m) {
      places_[bucket->members[m].index] = {bucket->index, m};
    }
  }
  for (std::size_t owner = 0; owner < owned.size(); ++owner) {
    if (const auto destination = destinations_[owner].lock()) {
      destination->adopt(owned[owner]);
    }
  }
}

void Reducer::check_not_stranded() {
  if (communicating_) {
    channel_.abort(kStranded);
    throw CommError(kStranded);
  }
}

void Reducer::settle() {
  if (!in_backward()) {
    if (watch_) {
      watch_->settle();
    }
    check_not_stranded();
  }
}

void Reducer::check_in_use() const {
  if (!watch_) {
    refuse(
        "the model has been wrapped again; use the new "
        "DistributedDataParallel, and fuse a new optimizer with that");
  }
}

void Reducer::check_still_frozen() const {
  for (const Trainable& frozen : model_.frozen) {
    if (frozen.param.requires_grad()) {
      refuse("'", frozen.name,
             "' was frozen when the model was wrapped, so its gradient would "
             "not be averaged; wrap the model anew");
    }
  }
}

void Reducer::note_forward() {
  check_in_use();
  check_still_frozen();
  settle();
  last_forward_syncs_ = suspended_ == 0;
  any_forward_syncs_ |= suspended_ == 0;
}

void Reducer::drop_gradients() const {
  for (const Trainable& trainable : model_.trainables) {
    trainable.param.mutable_grad().reset();
  }
}

std::shared_ptr<Reducer> wrapper_of(at::TensorList params) {
  for (const at::Tensor& param : params) {
    if (const auto listener = listener_of(param);
        listener && listener->reducer()) {
      return listener->reducer()->shared_from_this();
    }
  }
  return nullptr;
}

}  // namespace costep::detail
