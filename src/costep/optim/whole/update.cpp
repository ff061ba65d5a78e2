#include "costep/optim/whole/update.h"

#include <ATen/OpMathType.h>

#include <list>

#include "costep/base/torch_private.h"
#include "costep/rules/tensor_rule.h"

namespace costep::detail {
namespace {

bool go_together(const WholeUpdate& a, const WholeUpdate& b) {
  return &a.operands.rule == &b.operands.rule && a.sizes == b.sizes &&
         a.operands.param.dtype() == b.operands.param.dtype() &&
         a.operands.param.device() == b.operands.param.device();
}

WholeTensor open(const Kernels& kernels, const WholeUpdate& update) {
  const auto& [param, grad, rule, state, rounding] = update.operands;
  const at::ScalarType dtype = at::toOpMathType(param.scalar_type());
  const auto shaped = [&](const at::Tensor& values, at::IntArrayRef sizes) {
    return values.to(dtype).contiguous().resolve_neg().view(sizes);
  };
  WholeTensor tensor{
      .param = shaped(exact_values(param, state), update.sizes),
      .now = update.now,
      .stored_as = state.master.defined() ? dtype : param.scalar_type(),
      .unscaled_grad = shaped(grad, update.sizes),
      .scale = update.scale};
  for (int k = 0; k < kMaxSlots; ++k) {
    if (const auto shape =
            rule.slots[k].used ? rule.shape(k, update.sizes) : std::nullopt) {
      tensor.state[k] =
          shaped(decoded(kernels, state.slots[k], rule.slots[k], param.sizes()),
                 *shape);
    }
  }
  return tensor;
}

void close(const Kernels& kernels, const WholeUpdate& update,
           const WholeTensor& tensor) {
  const auto& [param, grad, rule, state, rounding] = update.operands;
  for (int k = 0; k < kMaxSlots; ++k) {
    if (tensor.state[k].defined()) {
      rounding.store_slot(kernels, k, state.slots[k], tensor.state[k]);
    }
  }
  if (state.master.defined()) {
    state.master.copy_(tensor.param.view_as(param));
  }
  rounding.store_param(kernels, param, tensor.param);
}

}  // namespace

void update_whole(const Kernels& kernels,
                  std::span<const WholeUpdate> updates) {
  const c10::NoGradGuard no_grad;
  const torch_private::ExcludeDispatchKeyGuard no_autocast(
      c10::autocast_dispatch_keyset);
  std::list<const WholeUpdate*> left;
  for (const WholeUpdate& update : updates) {
    if (update.operands.param.numel() > 0) {
      left.push_back(&update);
    }
  }
  while (!left.empty()) {
    // A CPU's BLAS may round a product differently in a batch, and fusing
    // changes which tensors a rank has. So there each tensor goes alone.
    const WholeUpdate& first = *left.front();
    std::int64_t room = first.operands.param.is_cpu() ? 1 : 1 << 26;
    std::vector<const WholeUpdate*> members;
    std::vector<WholeTensor> batch;
    for (auto next = left.begin(); next != left.end() && room > 0;) {
      if (go_together(first, **next)) {
        room -= first.operands.param.numel();
        batch.push_back(open(kernels, *members.emplace_back(*next)));
        next = left.erase(next);
      } else {
        ++next;
      }
    }
    first.operands.rule.update(batch);
    for (std::size_t i = 0; i < batch.size(); ++i) {
      close(kernels, *members[i], batch[i]);
    }
  }
}

}  // namespace costep::detail
