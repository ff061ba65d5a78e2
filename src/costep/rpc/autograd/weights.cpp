#include "costep/rpc/autograd/weights.h"

#include <ATen/ops/empty.h>

#include "costep/rpc/autograd/saved_tensors.h"

namespace costep::rpc::detail {

void Weight::add(Pin& pin) {
  const std::lock_guard lock(pins_mutex_);
  pins_.insert(&pin);
}

void Weight::remove(Pin& pin) {
  const std::lock_guard lock(pins_mutex_);
  pins_.erase(&pin);
}

Pin Weight::read(const Pin& pin) {
  const std::lock_guard lock(pins_mutex_);
  return pin;
}

void Weight::preserve_pins(uint64_t now) {
  updated_ = now;
  const std::lock_guard lock(pins_mutex_);
  if (pins_.empty()) {
    return;
  }
  const at::Tensor copy =
      at::empty({0}, at::device(storage_.device()).dtype(at::kByte))
          .set_(storage_)
          .clone();
  for (Pin* pin : pins_) {
    // One that something else has changed stays behind, to be refused.
    if (pin->tensor._version() == pin->version) {
      at::Tensor moved(
          pin->tensor.unsafeGetTensorImpl()->shallow_copy_and_detach(
              c10::VariableVersion(pin->version),
              /*allow_tensor_metadata_change=*/true));
      moved.unsafeGetTensorImpl()->set_storage_keep_dtype(copy.storage());
      pin->tensor = std::move(moved);
    }
  }
  pins_.clear();
}

std::shared_ptr<Weight> Weights::manage(const at::Tensor& parameter) {
  watch_saved_tensors();
  const c10::Storage& storage = parameter.storage();
  const std::lock_guard lock(mutex_);
  in_use_ = true;
  if (by_storage_.size() >= sweep_at_) {
    std::erase_if(by_storage_,
                  [](const auto& entry) { return entry.second.expired(); });
    sweep_at_ = 2 * by_storage_.size() + 64;
  }
  std::weak_ptr<Weight>& entry = by_storage_[storage.unsafeGetStorageImpl()];
  std::shared_ptr<Weight> weight = entry.lock();
  if (!weight) {
    entry = weight = std::make_shared<Weight>(storage);
  }
  return weight;
}

std::shared_ptr<Weight> Weights::find(const at::Tensor& tensor) {
  if (!in_use_ || !tensor.has_storage()) {
    return nullptr;
  }
  const c10::StorageImpl* storage =
      tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
  const std::lock_guard lock(mutex_);
  const auto found = by_storage_.find(storage);
  return found != by_storage_.end() ? found->second.lock() : nullptr;
}

}  // namespace costep::rpc::detail
