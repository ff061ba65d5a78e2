#pragma once

// The part of a step that runs on a GPU, always on its current stream.
//
// The GPU measures the gradients and writes the verdict (kernels/verdict.h) to
// its own memory. The update kernels that follow on the stream read it there,
// and do nothing if it says to skip. So the host need not wait in between. A
// copy of the verdict comes to the host, for whoever asks for the result.

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <span>
#include <vector>

#include "costep/kernels/gpu/runtime.h"
#include "costep/optim/param_group.h"
#include "costep/optim/step_options.h"

namespace costep::detail {

/// The spans that one call of a kernel updates.
struct Batch {
  const ParamGroup* group;
  kernels::Format format;
  c10::Device device;
  std::vector<kernels::Span> spans;
};

/// The batch of that kind, which is added if need be, with room for at most
/// `capacity` spans. Tensors must arrive group by group.
inline Batch& batch_for(std::vector<Batch>& batches, const ParamGroup& group,
                        kernels::Format format, c10::Device device,
                        std::size_t capacity) {
  for (auto batch = batches.rbegin();
       batch != batches.rend() && batch->group == &group; ++batch) {
    if (batch->format == format && batch->device == device) {
      return *batch;
    }
  }
  Batch& batch = batches.emplace_back(Batch{&group, format, device, {}});
  batch.spans.reserve(std::min(group.params.size(), capacity));
  return batch;
}

/// The kernels for that type of device, or null.
const kernels::gpu::Runtime* runtime_for(c10::Device device);

void update_on_gpu(const Batch& batch, const kernels::gpu::Orders& orders);

/// Which gradients a step measures.
struct Measured {
  bool clipped = false;
  bool other = false;

  bool includes(const ParamGroup& group) const {
    return group.max_grad_norm ? clipped : other;
  }
};

/// A verdict that a GPU reaches, and that its later kernels can read before the
/// host has heard of it.
class GpuVerdict {
 public:
  /// Judges those of `batches` that are on `device`.
  GpuVerdict(c10::Device device, std::span<const Batch> batches,
             Measured measured, const kernels::Terms& terms);

  const kernels::Verdict* on_device() const;

  /// Waits for the verdict, but not for what was launched after it.
  kernels::Verdict wait() const;

 private:
  at::Tensor on_device_;
  at::Tensor on_host_;
  c10::Event arrived_;
};

/// A step whose result the host does not know yet. Its counters have advanced,
/// and go back if it turns out to have been skipped.
struct PendingStep {
  struct Counter {
    at::Tensor tensor;
    float before;
    float after;
  };

  GpuVerdict verdict;
  bool clips;
  std::vector<Counter> counters;

  /// Waits for the verdict if any counter depends on it.
  void settle();
};

StepResult result_of(const kernels::Verdict& verdict, bool clips);

}  // namespace costep::detail
