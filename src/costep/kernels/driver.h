#pragma once

#include <c10/util/FunctionRef.h>

#include <optional>
#include <span>

#include "costep/detail/kernels/isa.h"
#include "costep/kernels/coding/coding.h"

namespace costep::kernels {

/// Calls `work(begin, end)` on ranges of the numbers below `count`, in ATen's
/// pool. `work` must not throw.
void in_parallel(std::int64_t count,
                 c10::function_ref<void(std::int64_t, std::int64_t)> work);

/// Divides the elements of `spans` evenly among ATen's threads, and calls
/// `work` with each thread's share. `work` must not throw.
void share_out(Format format, const std::optional<Coding>& coding,
               std::span<const Span> spans,
               c10::function_ref<void(std::span<const Span>)> work);

/// Whether any two of the spans' parameters share memory.
bool any_overlap(Format format, std::span<const Span> spans);

/// The squared norm of `scale` times the spans' gradients. The bits depend on
/// neither the number of threads nor the instruction set.
double squared_norm(Isa isa, Format format, double scale,
                    std::span<const Span> spans);

}  // namespace costep::kernels
