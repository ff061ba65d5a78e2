#pragma once

#include <c10/util/FunctionRef.h>

#include <span>

#include "costep/detail/kernels/isa.h"
#include "costep/detail/kernels/span.h"

namespace costep::kernels {

/// Divides the elements of `spans` evenly among ATen's threads, and calls
/// `work` with each thread's share. `work` must not throw.
void share_out(Format format, std::span<const Span> spans,
               c10::function_ref<void(std::span<const Span>)> work);

/// Whether any two of the spans' parameters share memory.
bool any_overlap(Format format, std::span<const Span> spans);

/// The squared norm of `scale` times the spans' gradients. The bits depend on
/// neither the number of threads nor the instruction set.
double squared_norm(Isa isa, Format format, double scale,
                    std::span<const Span> spans);

}  // namespace costep::kernels
