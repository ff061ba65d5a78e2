// The reducer between passes: its destinations and its buckets.

#include "costep/parallel/ddp/reducer.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <random>

#include "costep/parallel/agreement.h"

namespace costep::detail {
namespace {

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
      replica_set_(gather_numbers(channel_, std::random_device()())[0] + 1) {
  index_model();
}

void Reducer::index_model() {
  positions_.clear();
  for (const Trainable& trainable : model_.trainables) {
    positions_.emplace(trainable.param.unsafeGetTensorImpl(),
                       positions_.size());
  }
  std::vector<Trainable> weights = model_.trainables;
  weights.insert(weights.end(), model_.frozen.begin(), model_.frozen.end());
  check_.follow(std::move(weights));
  expected_.assign(model_.trainables.size(), {});
  learning_ = true;
  buckets_.clear();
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
  if (generation_++ > 0) {
    return;
  }
  had_buffers_ = !model_.buffers().empty();
  // An idle rank repeats both with no gradients.
  for (const bool is_flush : {false, true}) {
    joiner_.enrol(kPassNames[is_flush], kPassNames[is_flush], weak_from_this(),
                  [this, is_flush] {
                    drop_gradients();
                    open_pass(/*synchronised=*/true, is_flush);
                    end_pass();
                  });
  }
}

bool Reducer::has_unfrozen() const {
  return std::ranges::any_of(model_.frozen, &at::Tensor::requires_grad,
                             &Trainable::param);
}

bool Reducer::is_frozen() const {
  return std::ranges::none_of(model_.trainables, &at::Tensor::requires_grad,
                              &Trainable::param);
}

void Reducer::follow_module(const std::vector<Trainable>& params) {
  check_in_use();
  settle();
  // One that is frozen for a while stays, so that ranks need not agree on when.
  std::vector<Trainable> trainables;
  std::vector<Trainable> frozen;
  for (const Trainable& each : params) {
    if (const Trainable* known = find(each.param)) {
      trainables.push_back(*known);
    } else if (!each.param.requires_grad()) {
      frozen.push_back(each);
    } else if (listener_of(each.param)) {
      refuse("'", each.name,
             "' has come to require a gradient, but belongs to "
             "another wrapper or to an optimizer in backward");
    } else {
      trainables.push_back(each);
    }
  }
  const auto sharded = [&](const std::vector<Trainable>& list) {
    return std::ranges::count_if(
        list, [&](const Trainable& each) { return is_assigned(each); });
  };
  if (trainables.empty() || sharded(trainables) != sharded(model_.trainables)) {
    refuse(
        "a parameter whose gradient is sharded, or the last trainable one, has "
        "left the model; call unfuse_optimizer() first, or wrap the model "
        "anew");
  }
  const auto impl = [](const Trainable& each) {
    return each.param.unsafeGetTensorImpl();
  };
  const bool same =
      std::ranges::equal(trainables, model_.trainables, {}, impl, impl);
  if (!same || !std::ranges::equal(frozen, model_.frozen, {}, impl, impl)) {
    model_.trainables = std::move(trainables);
    model_.frozen = std::move(frozen);
    index_model();
    watch_.reset();
    watch();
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
  settle();  // a failed pass needs the buckets that it began with
  compression_ = compression;
  buckets_.clear();
}

void Reducer::set_hook(std::shared_ptr<Destination> hooked) {
  require_plain_averaging();
  if (!serves_passes_apart()) {
    refuse(kHookExcluded);
  }
  settle();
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
    trainable.owner = is_assigned(trainable) ? trainable.owner : 0;
    lines.push_back(c10::str("'", trainable.name, "'") +
                    (trainable.owner != 0 ? ", sharded" : ""));
  }
  require_agreement(
      channel_, "the ranks would reduce their gradients differently", lines);
  // Copies into buckets and back take longer than to reduce through the cache,
  // unless several threads make them.
  layout_.in_place =
      channel_.shares_memory() && !layout_.lends && !has_hook() &&
      !compression_ &&
      std::ranges::max(gather_numbers(channel_, at::get_num_threads())) == 1;
  // A hook does not reduce the stamp, and to read it would wait for a GPU.
  layout_.stamped =
      !has_hook() && std::ranges::all_of(model_.trainables, &at::Tensor::is_cpu,
                                         &Trainable::param);
  check_.set_occasional(!layout_.stamped);
  layout_.streams =
      layout_.stamped && uses_link(channel_, model_.trainables) &&
      std::ranges::count(model_.trainables, 0U, &Trainable::owner) ==
          std::ssize(model_.trainables);
  buckets_ = make_buckets(channel_, model_.trainables, expected_, layout_);
  if (!has_hook()) {
    destinations_[0] = unowned_ = layout_.streams && buckets_.size() > 1
                                      ? make_streamer(channel_, compression_)
                                      : make_averager(compression_);
    unowned_->begin_pass(pass_);
  }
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

std::int64_t Reducer::graph_bytes() const {
  return uses_link(channel_, model_.trainables)
             ? largest_bucket(channel_, model_.trainables, {layout_.cap_bytes})
             : 0;
}

void Reducer::fail(const std::string& reason) {
  channel_.abort(reason);
  throw CommError(reason);
}

void Reducer::settle() {
  if (!in_backward()) {
    if (watch_) {
      watch_->settle();
    }
    complete_failed_pass();
  }
}

void Reducer::check_in_use() const {
  if (!watch_) {
    refuse(
        "the model has been wrapped again; use the new "
        "DistributedDataParallel, and fuse a new optimizer with that");
  }
}

void Reducer::note_forward() {
  check_in_use();
  settle();
  watch_->reattach();
  if (checks_replicas()) {
    check_.observe(ReplicaCheck::Moment::kForward);
  }
  last_forward_syncs_ = suspended_ == 0;
  any_forward_syncs_ |= suspended_ == 0;
}

bool Reducer::has_gradients() const {
  return std::ranges::any_of(model_.trainables, [](const Trainable& each) {
    return each.param.grad().defined();
  });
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
