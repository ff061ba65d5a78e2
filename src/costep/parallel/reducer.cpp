#include "costep/parallel/reducer.h"

#include "costep/kernels/span.h"

namespace costep::detail {
namespace {

/// Leaves the average over the ranks in each `.grad`.
class Averager final : public Destination {
 public:
  void reduce(const Bucket& bucket, const Group& channel) override {
    channel.all_reduce(bucket.data, ReduceOp::kAvg);
  }

  void finish(const Bucket& bucket) override {
    for (std::size_t m = 0; m < bucket.members.size(); ++m) {
      const Bucket::Member& member = bucket.members[m];
      if (!member.present && is_set(bucket.flags, m, kernels::kOneCopy)) {
        member.trainable.param.mutable_grad() = member.view;
      }
    }
  }
};

}  // namespace

Reducer::Reducer(Group channel, std::vector<Trainable> trainables,
                 std::vector<Trainable> frozen, std::int64_t cap_bytes)
    : channel_(std::move(channel)),
      trainables_(std::move(trainables)),
      frozen_(std::move(frozen)),
      cap_bytes_(cap_bytes),
      averager_(std::make_shared<Averager>()),
      destinations_{averager_} {
  build();
}

void Reducer::watch() {
  std::vector<at::Tensor> params;
  params.reserve(trainables_.size());
  for (const Trainable& trainable : trainables_) {
    params.push_back(trainable.param);
  }
  watch_.emplace(std::move(params), weak_from_this());
}

void Reducer::build() {
  Buckets buckets;
  places_.resize(trainables_.size());
  for (Bucket& bucket : make_buckets(channel_, trainables_, cap_bytes_)) {
    for (std::size_t m = 0; m < bucket.members.size(); ++m) {
      places_[bucket.members[m].index] = {buckets.size(), m};
    }
    buckets.push_back(std::make_shared<Bucket>(std::move(bucket)));
  }
  buckets_ = std::move(buckets);
}

bool Reducer::is_assigned(std::size_t index) const {
  const std::size_t owner = trainables_[index].owner;
  return owner != 0 && !destinations_[owner].expired();
}

void Reducer::assign(std::span<const std::size_t> indices,
                     const std::shared_ptr<Destination>& destination) {
  for (const std::size_t index : indices) {
    trainables_[index].owner = destinations_.size();
  }
  destinations_.emplace_back(destination);
  build();
}

std::shared_ptr<Destination> Reducer::destination_of(
    const Bucket& bucket) const {
  const auto destination = destinations_[bucket.owner()].lock();
  return destination ? destination : averager_;
}

Reducer::Buckets Reducer::buckets_of(const Destination& destination) const {
  Buckets found;
  for (const auto& bucket : buckets_) {
    if (destination_of(*bucket).get() == &destination) {
      found.push_back(bucket);
    }
  }
  return found;
}

void Reducer::check_not_stranded() {
  if (communicating_) {
    const char* reason =
        "a backward pass failed after some of its gradients had been sent, so "
        "the ranks of DistributedDataParallel are out of step";
    channel_.abort(reason);
    throw CommError(reason);
  }
}

void Reducer::settle() {
  if (!in_backward()) {
    watch_->settle();
    check_not_stranded();
  }
}

void Reducer::begin_pass() {
  check_not_stranded();
  for (const Trainable& frozen : frozen_) {
    if (frozen.param.requires_grad()) {
      refuse("'", frozen.name,
             "' was frozen when the model was wrapped, so its gradient would "
             "not be averaged; destroy the wrapper and any fused optimizer, "
             "and wrap the model anew");
    }
  }
  synchronised_ = suspended_ == 0;
  for (const auto& weak : destinations_) {
    if (const auto destination = weak.lock()) {
      destination->begin_pass(synchronised_);
    }
  }
  collected_.assign(trainables_.size(), false);
  progress_.clear();
  for (const auto& bucket : buckets_) {
    progress_.push_back({bucket->members.size()});
  }
  launched_ = 0;
}

void Reducer::gradient_ready(std::size_t index, bool again) {
  if (!synchronised_) {
    return;
  }
  const auto [bucket, member] = places_[index];
  if (progress_[bucket].in_flight) {
    refuse("'", trainables_[index].name,
           "' received a second gradient after its first had been sent, as a "
           "shared weight does under reentrant checkpointing; use "
           "non-reentrant checkpointing");
  }
  buckets_[bucket]->collect(member);
  if (!again) {
    collected_[index] = true;
    --progress_[bucket].missing;
    launch_ready();
  }
}

void Reducer::launch_ready() {
  // The last bucket has nothing to overlap with, so end_pass() reduces it on
  // this thread.
  for (; launched_ + 1 < buckets_.size() && progress_[launched_].missing == 0;
       ++launched_) {
    const std::shared_ptr<Bucket>& bucket = buckets_[launched_];
    const auto destination = destination_of(*bucket);
    if (destination->take(*bucket)) {
      communicating_ = progress_[launched_].in_flight = true;
      works_.push_back(
          channel_.async([destination, bucket](const Group& channel) {
            destination->reduce(*bucket, channel);
          }));
    }
  }
}

void Reducer::end_pass() {
  if (!synchronised_) {
    return;
  }
  for (std::size_t index = 0; index < trainables_.size(); ++index) {
    if (!collected_[index]) {
      buckets_[places_[index].bucket]->collect(places_[index].member);
      --progress_[places_[index].bucket].missing;
    }
  }
  launch_ready();
  for (const Work& work : std::exchange(works_, {})) {
    work.wait();
  }
  if (const auto last = destination_of(*buckets_.back());
      last->take(*buckets_.back())) {
    communicating_ = true;
    last->reduce(*buckets_.back(), channel_);
  }
  communicating_ = false;
  ++passes_;
  for (const auto& bucket : buckets_) {
    destination_of(*bucket)->finish(*bucket);
  }
}

}  // namespace costep::detail
