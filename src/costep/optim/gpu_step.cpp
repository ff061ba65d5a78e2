#include "costep/optim/gpu_step.h"

#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>

#include <cstring>

#include "costep/base/torch_private.h"
#include "costep/optim/inspect.h"

namespace costep {
namespace detail {
namespace {

/// Makes a device current, and knows where its kernels go.
struct OnGpu {
  explicit OnGpu(c10::Device device)
      : guard(device),
        stream(
            torch_private::VirtualGuardImpl(device.type()).getStream(device)),
        queue{device.index(), stream.native_handle()},
        runtime(*runtime_for(device)) {}

  c10::DeviceGuard guard;
  c10::Stream stream;
  kernels::gpu::Queue queue;
  const kernels::gpu::Runtime& runtime;
};

}  // namespace

const kernels::gpu::Runtime* runtime_for(c10::Device device) {
  return kernels::gpu::load_runtime(
      c10::DeviceTypeName(device.type(), /*lower_case=*/true));
}

void update_on_gpu(const Batch& batch, const kernels::gpu::Orders& orders) {
  const OnGpu gpu(batch.device);
  const ErasedRule& rule = batch.group->rule.erased();
  gpu.runtime.update(gpu.queue, *rule.type, rule.value, batch.format, orders,
                     batch.spans);
}

GpuVerdict::GpuVerdict(c10::Device device, std::span<const Batch> batches,
                       Measured measured, const kernels::Terms& terms)
    : arrived_(device.type()) {
  const OnGpu gpu(device);
  const auto bytes = at::TensorOptions(at::kByte);
  on_device_ = at::empty({sizeof(kernels::Verdict)}, bytes.device(device));
  on_host_ = at::empty({sizeof(kernels::Verdict)}, bytes.pinned_memory(true));

  const auto included = [&](const Batch& batch) {
    return batch.device == device && measured.includes(*batch.group);
  };
  kernels::gpu::Sums sums{};
  for (const Batch& batch : batches) {
    (batch.group->max_grad_norm ? sums.clipped : sums.other) +=
        included(batch) ? kernels::gpu::count_sums(batch.spans) : 0;
  }
  // Only later work on this stream can reuse the memory, so it need not last.
  const at::Tensor room = at::empty({sums.clipped + sums.other},
                                    at::device(device).dtype(at::kDouble));
  auto* clipped = room.mutable_data_ptr<double>();
  double* other = clipped + sums.clipped;
  sums.first = clipped;
  for (const Batch& batch : batches) {
    if (included(batch)) {
      double*& next = batch.group->max_grad_norm ? clipped : other;
      gpu.runtime.sum_squares(gpu.queue, batch.format, terms, batch.spans,
                              next);
      next += kernels::gpu::count_sums(batch.spans);
    }
  }
  gpu.runtime.judge(
      gpu.queue, terms, sums,
      static_cast<kernels::Verdict*>(on_device_.mutable_data_ptr()));
  on_host_.copy_(on_device_, /*non_blocking=*/true);
  arrived_.record(gpu.stream);
}

const kernels::Verdict* GpuVerdict::on_device() const {
  return static_cast<const kernels::Verdict*>(on_device_.const_data_ptr());
}

kernels::Verdict GpuVerdict::wait() const {
  arrived_.synchronize();
  kernels::Verdict verdict;
  std::memcpy(&verdict, on_host_.const_data_ptr(), sizeof verdict);
  return verdict;
}

void PendingStep::settle() {
  if (!counters.empty() && verdict.wait().skipped) {
    for (const auto& [tensor, before, after] : counters) {
      // One that was assigned meanwhile keeps its new value.
      if (float& number = number_in(tensor); number == after) {
        number = before;
      }
    }
  }
  counters.clear();
}

StepResult result_of(const kernels::Verdict& verdict, bool clips) {
  return {.skipped = verdict.skipped,
          .grad_norm = clips ? std::optional(verdict.norm) : std::nullopt};
}

}  // namespace detail

StepResult StepResult::wait() const {
  return pending ? detail::result_of(pending->verdict.wait(), pending->clips)
                 : *this;
}

}  // namespace costep
