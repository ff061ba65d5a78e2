#include "costep/optim/norms.h"

#include <unordered_map>

#include "costep/kernels/driver.h"
#include "costep/optim/gradients.h"
#include "costep/optim/inspect.h"

namespace costep::detail {

SquaredNorms squared_norms(const Kernels& kernels,
                           std::span<const Gradient> gradients, double scale,
                           Measured measured) {
  std::vector<Batch> batches;
  std::vector<at::Tensor> clipped;
  std::vector<at::Tensor> other;
  for (const auto& [group, values, index] : gradients) {
    if (!measured.includes(*group)) {
      continue;
    }
    const ErasedRule& rule = group->rule.erased();
    const auto format = format_of(values.scalar_type(), false);
    const bool has_kernel =
        format &&
        (is_plain(values) ? !kernels.aten
                          : is_plain_on_gpu(values) &&
                                kernels.has_gpu_kernel(*group, values));
    if (has_kernel && values.is_non_overlapping_and_dense()) {
      batch_for(batches, *group, *format, values.device(), gradients.size())
          .spans.push_back(
              {.size = real_numel(values), .grad = address_of(values)});
    } else {
      (group->max_grad_norm ? clipped : other)
          .push_back(usable_gradient(rule, index, values));
    }
  }
  SquaredNorms norms;
  std::unordered_map<c10::Device, GpuVerdict> gpus;
  for (const Batch& batch : batches) {
    if (batch.device.is_cpu()) {
      (batch.group->max_grad_norm ? norms.clipped : norms.other) +=
          kernels::squared_norm(kernels.isa, batch.format, scale, batch.spans);
    } else {
      gpus.try_emplace(batch.device, batch.device, batches, measured,
                       kernels::Terms{.scale = scale});
    }
  }
  norms.clipped += squared_norm_any(kernels, clipped, scale);
  norms.other += squared_norm_any(kernels, other, scale);
  for (const auto& [device, verdict] : gpus) {
    const SquaredNorms found = verdict.wait().norms;
    norms = {norms.clipped + found.clipped, norms.other + found.other};
  }
  return norms;
}

}  // namespace costep::detail
