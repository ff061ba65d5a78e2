#include "costep/parallel/sharding/seals.h"

#include "costep/base/torch_private.h"
#include "costep/optim/inspect.h"
#include "costep/optim/param_state.h"

namespace costep::detail {
namespace {

at::Tensor seal_for(const at::Tensor& param) {
  const StateMode mode;
  auto storage = c10::make_intrusive<c10::StorageImpl>(
      c10::StorageImpl::use_byte_size_t(), param.nbytes(),
      c10::DataPtr(nullptr, param.device()), nullptr, false);
  storage->release_data_and_set_meta_custom_data_ptr_error_msg_(
      "this .grad is sealed: with shard_gradients or in_backward, no rank has "
      "the whole average. Fuse the optimizer without them, or else clip with "
      "max_grad_norm, log optimizer.grad_norm, scale with costep's GradScaler, "
      "clear with optimizer.zero_grad(), and call unfuse_optimizer() before "
      "another optimizer steps");
  at::Tensor seal = torch_private::make_tensor<c10::TensorImpl>(
      c10::Storage(std::move(storage)),
      c10::DispatchKeySet(param.options().computeDispatchKey()), param.dtype());
  seal.unsafeGetTensorImpl()->set_sizes_contiguous(param.sizes());
  return seal;
}

}  // namespace

bool Seals::is_sealed(std::size_t i) const {
  return params_[i].grad().is_same(entries_[i].seal) &&
         is_seal(entries_[i].seal);  // to assign `.data` gives it memory
}

bool Seals::is_replaced(std::size_t i) const {
  const Entry& entry = entries_[i];
  return params_[i].grad().defined() &&
         (!is_sealed(i) ||
          (entry.older && entry.older->current_version() != entry.writes));
}

void Seals::begin_pass() {
  unseal();
  for (std::size_t i = 0; i < params_.size(); ++i) {
    const at::Tensor& grad = params_[i].grad();
    entries_[i].older.reset();
    if (grad.defined() && !grad.is_inference()) {
      entries_[i].older = grad.unsafeGetTensorImpl()->version_counter();
    }
  }
}

void Seals::seal() {
  unseal();
  for (std::size_t i = 0; i < params_.size(); ++i) {
    auto& [seal, hidden, older, writes] = entries_[i];
    writes = older ? older->current_version() : 0;
    seal = is_seal(seal) ? seal : seal_for(params_[i]);
    hidden = std::exchange(params_[i].mutable_grad(), seal);
  }
  sealed_ = true;
}

void Seals::unseal() {
  for (std::size_t i = 0; sealed_ && i < params_.size(); ++i) {
    at::Tensor hidden = std::exchange(entries_[i].hidden, {});
    if (is_sealed(i)) {
      params_[i].mutable_grad() = std::move(hidden);
    }
  }
  sealed_ = false;
}

}  // namespace costep::detail
