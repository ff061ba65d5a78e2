#pragma once

// The interface to the GPU kernels. They lie in a library of their own,
// libcostep_cuda.so, so that nothing else needs nvcc or a driver.

#include <optional>
#include <span>
#include <string_view>
#include <typeinfo>

#include "costep/kernels/coding/coding.h"
#include "costep/kernels/verdict.h"

namespace costep::kernels::gpu {

/// Where kernels run: a device's index, and the handle of one of its streams.
struct Queue {
  int device;
  void* stream;
};

/// How an update scales its gradients: by the verdict `on_device` if there is
/// one, and otherwise by `verdict`. With a `coding`, it also follows that.
struct Orders {
  Scaling scaling;
  Verdict verdict;
  const Verdict* on_device = nullptr;
  std::optional<Coding> coding = std::nullopt;
};

/// Partial sums of squares: those of the groups that clip, then the others.
struct Sums {
  const double* first;
  std::int64_t clipped;
  std::int64_t other;
};

inline constexpr int kElementsPerSum = 32768;

/// How many partial sums the gradients of `spans` have.
std::int64_t count_sums(std::span<const Span> spans);

/// Launches kernels, and never waits for them. Pointers to numbers are the
/// device's.
class Runtime {
 public:
  virtual ~Runtime() = default;

  /// Whether rules of this type have a kernel.
  virtual bool has(const std::type_info& type) const = 0;

  /// Applies the rule of that type which lies at `rule`.
  virtual void update(Queue queue, const std::type_info& type, const void* rule,
                      Format format, const Orders& orders,
                      std::span<const Span> spans) const = 0;

  /// Writes the partial sums of the scaled gradients' squares.
  virtual void sum_squares(Queue queue, Format format, const Terms& terms,
                           std::span<const Span> spans, double* sums) const = 0;

  virtual void judge(Queue queue, const Terms& terms, const Sums& sums,
                     Verdict* verdict) const = 0;
};

/// The runtime in libcostep_`device_type`.so, or null if this build has none.
/// Throws if it has one that cannot be loaded.
const Runtime* load_runtime(std::string_view device_type);

}  // namespace costep::kernels::gpu

/// What such a library exports.
extern "C" [[gnu::visibility("default")]] const costep::kernels::gpu::Runtime*
costep_gpu_runtime();
