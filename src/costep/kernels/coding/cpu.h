#pragma once

#include <c10/util/FunctionRef.h>

#include "costep/detail/kernels/isa.h"
#include "costep/kernels/coding/coding.h"

namespace costep::kernels {

/// What the noise of a run of elements depends on, as in a Span.
struct Dither {
  std::uint32_t position = 0;
  std::uint32_t key = 0;
};

/// These convert `count` elements, which start a block, to and from a cell that
/// is not kFloat.
void widen(Isa isa, Cell cell, const void* from, float* to, std::int64_t count);
void narrow(Isa isa, Cell cell, const float* from, void* to, std::int64_t count,
            Dither dither);

/// Updates `span` a *tile* at a time. A tile is widened into buffers that stay
/// in the nearest cache, given to `update`, which is a rule's ordinary kernel,
/// and narrowed again. So memory is still passed over once.
void update_coded(Isa isa, Format format, const Coding& coding,
                  const Span& span,
                  c10::function_ref<void(Format, const Span&)> update);

}  // namespace costep::kernels
