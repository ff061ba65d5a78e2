#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <unordered_set>

#include "costep/rpc/autograd/weights_lock.h"

namespace costep::rpc::detail {

/// A tensor that autograd has saved for a backward pass.
struct Pin {
  at::Tensor tensor;
  int64_t version = 0;  ///< What `tensor` must still have when it is used.
};

/// The memory of a parameter that distributed optimizers update. A step writes
/// in place, so the parameter keeps its address. If a pending backward pass has
/// pinned the memory, the step first moves the pins to a copy.
class Weight {
 public:
  explicit Weight(c10::Storage storage) : storage_(std::move(storage)) {}

  bool underlies(const at::Tensor& tensor) const {
    return tensor.storage().is_alias_of(storage_);
  }

  void add(Pin& pin);
  void remove(Pin& pin);
  Pin read(const Pin& pin);

  /// Call this before a step writes. All the pins share one copy.
  void preserve_pins(uint64_t now);

  /// The `now` of the last step.
  uint64_t updated() const { return updated_; }

  /// Held by a step.
  std::mutex update_mutex;

  /// Set once a hogwild optimizer has it: pins then see its changes.
  std::atomic<bool> hogwild = false;

 private:
  const c10::Storage storage_;
  std::mutex pins_mutex_;
  std::unordered_set<Pin*> pins_;
  std::atomic<uint64_t> updated_ = 0;
};

/// The weights of one worker, which all its optimizers share.
class Weights {
 public:
  /// The weight under `parameter`, which is made if it is new.
  std::shared_ptr<Weight> manage(const at::Tensor& parameter);

  /// The weight of which `tensor` is a view; null if there is none.
  std::shared_ptr<Weight> find(const at::Tensor& tensor);

  /// Whether this worker has ever had one.
  bool in_use() const { return in_use_; }

  /// A clock that each step advances.
  uint64_t now() const { return now_; }
  uint64_t tick() { return ++now_; }

  WeightsLock& lock() { return lock_; }

 private:
  std::mutex mutex_;
  std::unordered_map<const c10::StorageImpl*, std::weak_ptr<Weight>>
      by_storage_;
  size_t sweep_at_ = 64;
  std::atomic<bool> in_use_ = false;
  std::atomic<uint64_t> now_ = 0;
  WeightsLock lock_;
};

}  // namespace costep::rpc::detail
