#pragma once

#include <ATen/ops/empty.h>

#include "costep/optim/core.h"

namespace costep::python {

/// Remembers the tensors of a state that a fused optimizer has lent, without
/// keeping them alive. Those that outlive the step that took the state back are
/// held by the user, who expects them to stay the state, as in torch.optim.
class Loans {
 public:
  explicit Loans(detail::OptimizerCore& core) {
    for (std::size_t index = 0; index < core.states.size(); ++index) {
      for (std::size_t k = 0; const at::Tensor* each : all_of(core, index)) {
        if (each->defined() && each->has_storage()) {
          loans_.push_back({index, k, each->storage().getWeakStorageImpl(),
                            each->storage_offset(), each->sizes().vec(),
                            each->strides().vec(), each->options()});
        }
        ++k;
      }
    }
  }

  bool any_is_held(detail::OptimizerCore& core) const {
    return std::ranges::any_of(
        loans_, [&](const Loan& loan) { return held(loan, core).defined(); });
  }

  /// Moves the whole state of `core` into the tensors that are held.
  void renew(detail::OptimizerCore& core) const {
    const detail::StateMode mode;
    for (const Loan& loan : loans_) {
      at::Tensor& now = *all_of(core, loan.index)[loan.k];
      if (const at::Tensor old = held(loan, core);
          old.defined() && old.dtype() == now.dtype()) {
        now = old.copy_(now);
      }
    }
  }

 private:
  struct Loan {
    std::size_t index;
    std::size_t k;
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    std::int64_t offset;
    std::vector<std::int64_t> sizes;
    std::vector<std::int64_t> strides;
    at::TensorOptions options;
  };

  static std::vector<at::Tensor*> all_of(detail::OptimizerCore& core,
                                         std::size_t index) {
    detail::ParamState& state = core.states.at(index);
    std::vector<at::Tensor*> tensors{&state.step, &state.scalars.front(),
                                     &state.scalars.back()};
    std::ranges::copy(state.per_element(), std::back_inserter(tensors));
    return tensors;
  }

  /// The tensor, if it lives on although the optimizer has replaced it.
  static at::Tensor held(const Loan& loan, detail::OptimizerCore& core) {
    const at::Tensor& now = *all_of(core, loan.index)[loan.k];
    const c10::Storage storage(loan.storage.lock());
    if (!storage || !now.defined() || now.storage().is_alias_of(storage)) {
      return {};
    }
    return at::empty({0}, loan.options)
        .set_(storage, loan.offset, loan.sizes, loan.strides);
  }

  std::vector<Loan> loans_;
};

}  // namespace costep::python
