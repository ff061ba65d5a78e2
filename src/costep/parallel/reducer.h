#pragma once

#include <memory>
#include <optional>

#include "costep/optim/backward_watch.h"
#include "costep/parallel/bucket.h"

namespace costep::detail {

/// What becomes of the buckets of some parameters.
class Destination {
 public:
  virtual ~Destination() = default;

  /// A backward pass begins. Unless it is `synchronised`, nothing follows.
  virtual void begin_pass(bool /*synchronised*/) {}

  /// A bucket is full. Returns whether reduce() has anything to do with it, in
  /// which case no gradient may enter it again in this pass.
  virtual bool take(Bucket& /*bucket*/) { return true; }

  /// Runs in the same order on all ranks, perhaps on the channel's thread.
  virtual void reduce(const Bucket& bucket, const Group& channel) = 0;

  /// Called for each bucket once all have been reduced.
  virtual void finish(const Bucket& bucket) = 0;
};

/// Collects gradients into buckets during backward, and hands each full bucket
/// to its Destination, by default one that averages it.
///
/// Buckets are launched in one fixed order on a channel of their own, so
/// neither the order of arrival nor the user's collectives can make ranks
/// disagree.
class Reducer final : public BackwardListener,
                      public std::enable_shared_from_this<Reducer> {
 public:
  using Buckets = std::vector<std::shared_ptr<Bucket>>;

  /// `frozen` are the parameters that must not come to require gradients.
  Reducer(Group channel, std::vector<Trainable> trainables,
          std::vector<Trainable> frozen, std::int64_t cap_bytes);

  /// Starts to follow backward passes.
  void watch();

  const Group& channel() const { return channel_; }
  const std::vector<Trainable>& trainables() const { return trainables_; }

  /// The number of passes that have been synchronised.
  std::int64_t passes() const { return passes_; }

  /// Whether trainable `index` goes to a destination of its own.
  bool is_assigned(std::size_t index) const;

  /// Sends the given trainables to `destination` for as long as that lives.
  void assign(std::span<const std::size_t> indices,
              const std::shared_ptr<Destination>& destination);

  /// The buckets of `destination`. The next assign() replaces them.
  Buckets buckets_of(const Destination& destination) const;

  /// Passes are synchronised while the sum of all `change` is zero.
  void suspend(int change) { suspended_ += change; }

  /// Call between passes. If the last one failed halfway through its buckets,
  /// the ranks are out of step, and this fails the channel and throws.
  void settle();

  void begin_pass() override;
  void gradient_ready(std::size_t index, bool again) override;
  void end_pass() override;

 private:
  struct Place {
    std::size_t bucket;
    std::size_t member;
  };

  struct Progress {
    std::size_t missing;
    bool in_flight = false;
  };

  void build();
  void check_not_stranded();
  void launch_ready();
  std::shared_ptr<Destination> destination_of(const Bucket& bucket) const;

  Group channel_;
  std::vector<Trainable> trainables_;
  std::vector<Trainable> frozen_;
  std::int64_t cap_bytes_;
  std::shared_ptr<Destination> averager_;
  std::vector<std::weak_ptr<Destination>> destinations_;  // by owner
  Buckets buckets_;
  std::vector<Place> places_;  // by trainable
  std::optional<BackwardWatch> watch_;
  int suspended_ = 0;
  std::int64_t passes_ = 0;

  // The present pass.
  bool synchronised_ = false;
  std::vector<bool> collected_;     // by trainable
  std::vector<Progress> progress_;  // by bucket
  std::size_t launched_ = 0;
  bool communicating_ = false;
  std::vector<Work> works_;
};

}  // namespace costep::detail
