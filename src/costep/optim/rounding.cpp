#include "costep/optim/rounding.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/util/accumulate.h>

#include "costep/optim/inspect.h"
#include "costep/optim/param_state.h"

namespace costep::detail {
namespace {

using kernels::Cell;
using kernels::kBlock;
using kernels::kScaleBytes;
using kernels::Storage;

/// The arithmetic in ATen's operations. A row of a tensor is a block.
namespace in_aten {
#define COSTEP_TARGET

using Floats = at::Tensor;
using Words = at::Tensor;

Words operator<<(const Words& x, int bits) {
  return x.bitwise_left_shift(bits);
}
Words operator>>(const Words& x, int bits) {
  return x.bitwise_right_shift(bits);
}
Words bits_of(const Floats& x) { return x.view(at::kInt); }
Floats from_bits(const Words& x) { return x.view(at::kFloat); }
Floats to_real(const Words& x) { return x.to(at::kFloat); }
Words to_whole(const Floats& x) { return x.to(at::kInt); }
Words constant(std::uint32_t x) {
  return at::scalar_tensor(static_cast<std::int32_t>(x), at::kInt);
}
Words least(const Words& a, const Words& b) { return a.minimum(b); }
Words most(const Words& a, const Words& b) { return a.maximum(b); }
Words below(const Words& a, const Words& b) {
  return (a.dim() > 0 ? a.lt(b) : b.gt(a)).to(at::kInt).neg_();
}

#include "costep/kernels/coding/arithmetic.inc"
#undef COSTEP_TARGET

at::Tensor in_rows(const at::Tensor& flat, std::int64_t length) {
  return at::constant_pad_nd(flat,
                             {0, (length - flat.numel() % length) % length})
      .view({-1, length});
}

at::Tensor widen(Cell cell, const at::Tensor& stored, std::int64_t count) {
  const at::Tensor rows = in_rows(stored, kScaleBytes + kBlock);
  const Words scales =
      rows.narrow(1, 0, kScaleBytes).contiguous().view(at::kInt);
  const Words bytes = rows.narrow(1, kScaleBytes, kBlock).to(at::kInt) & 255;
  return (cell.storage == Storage::kSigned ? Code<true>::decode(bytes, scales)
                                           : Code<false>::decode(bytes, scales))
      .view(-1)
      .narrow(0, 0, count);
}

/// What the stored tensor is to be copied from, in one dimension.
at::Tensor narrow(Cell cell, const at::Tensor& flat, kernels::Dither dither) {
  const Floats values = in_rows(flat, kBlock);
  Words noise = constant(kHalfway);
  if (cell.is_stochastic) {
    const Words places =
        at::arange(values.numel(), flat.options().dtype(at::kLong))
            .add_(std::int64_t{dither.position})
            .to(at::kInt);
    noise = noise_of(places.view_as(values) * kSeedStep + constant(dither.key));
  }
  if (!cell.is_coded()) {
    return (cell.storage == Storage::kHalf ? dither_half(values, noise)
                                           : dither_bfloat16(values, noise))
        .view(-1)
        .narrow(0, 0, flat.numel());
  }
  const auto rows = [&]<class Codes>(Codes) {
    const Words scales =
        Codes::scale_for(finite_size_of(values).amax(1, /*keepdim=*/true));
    const Words codes = Codes::encode(values, scales, noise).to(at::kByte);
    return at::cat({scales.view(at::kChar), codes.view(at::kChar)}, 1);
  };
  return (cell.storage == Storage::kSigned ? rows(Code<true>())
                                           : rows(Code<false>()))
      .view(-1)
      .narrow(0, 0, cell.bytes(flat.numel()));
}

}  // namespace in_aten

Storage storage_of(at::ScalarType dtype, Moment moment) {
  if (dtype == at::kChar) {
    return moment == Moment::kSecond ? Storage::kSquares : Storage::kSigned;
  }
  if (dtype == at::kHalf) {
    return Storage::kHalf;
  }
  return dtype == at::kBFloat16 ? Storage::kBFloat16 : Storage::kFloat;
}

void store_in(const Kernels& kernels, Cell cell, kernels::Dither dither,
              const at::Tensor& stored, const at::Tensor& values) {
  if (!cell.is_coded() && !cell.is_stochastic) {
    stored.copy_(values.sizes() == stored.sizes() ? values
                                                  : values.view_as(stored));
    return;
  }
  const at::Tensor flat = values.to(at::kFloat).contiguous().view(-1);
  if (is_plain(stored) && stored.is_contiguous() && !kernels.aten) {
    kernels::narrow(kernels.isa, cell, flat.const_data_ptr<float>(),
                    address_of(stored), flat.numel(), dither);
  } else if (flat.numel() > 0) {
    stored.copy_(in_aten::narrow(cell, flat, dither).view_as(stored));
  }
}

}  // namespace

std::optional<kernels::Coding> coding_of(const ParamGroup& group,
                                         at::ScalarType dtype) {
  if (!may_dither(group)) {
    return std::nullopt;
  }
  const at::ScalarType usual = usual_state_dtype(group, dtype);
  const Storage own = storage_of(dtype, Moment::kNone);
  kernels::Coding coding{.param{own, group.stochastic_rounding &&
                                         usual == dtype &&
                                         own != Storage::kFloat}};
  bool is_needed = coding.param.is_stochastic;
  for (int k = 0; k < kMaxSlots; ++k) {
    const Slot& slot = group.rule.erased().slots[k];
    const at::ScalarType stored = slot_dtype(group, slot, dtype);
    Cell& cell = coding.slots[k] = {storage_of(stored, slot.moment)};
    // A step changes these by less than their spacing, so rounding to the
    // nearest would leave them where they are.
    const bool would_stick =
        cell.is_coded() ||
        (group.state_dtype && slot.moment == Moment::kSecond);
    cell.is_stochastic = cell.storage != Storage::kFloat &&
                         (group.stochastic_rounding || would_stick);
    is_needed |= slot.used && (cell.is_stochastic || stored != usual);
  }
  return is_needed ? std::optional(coding) : std::nullopt;
}

void Rounding::store_param(const Kernels& kernels, const at::Tensor& stored,
                           const at::Tensor& values) const {
  store_in(kernels, coding ? coding->param : Cell(), dither, stored, values);
}

void Rounding::store_slot(const Kernels& kernels, int slot,
                          const at::Tensor& stored,
                          const at::Tensor& values) const {
  store_in(kernels, coding ? coding->slots[slot] : Cell(),
           {dither.position, kernels::key_of_slot(dither.key, slot)}, stored,
           values);
}

at::Tensor decoded(const Kernels& kernels, const at::Tensor& stored,
                   const Slot& slot, at::IntArrayRef sizes) {
  if (!is_coded(stored, slot)) {
    return stored;
  }
  const Cell cell{storage_of(at::kChar, slot.moment)};
  const std::int64_t count = c10::multiply_integers(sizes);
  if (stored.sizes() != at::IntArrayRef(cell.bytes(count))) {
    refuse("the 8-bit state '", slot.name, "' has shape ", stored.sizes(),
           ", but a parameter of shape ", sizes, " needs ", cell.bytes(count),
           " bytes");
  }
  if (count > 0 && (!is_plain(stored) || kernels.aten)) {
    return in_aten::widen(cell, stored, count).view(sizes);
  }
  const at::Tensor values = stored.new_empty(sizes, at::kFloat);
  if (count > 0) {
    kernels::widen(kernels.isa, cell, stored.contiguous().const_data_ptr(),
                   values.mutable_data_ptr<float>(), count);
  }
  return values;
}

at::Tensor encoded(const Kernels& kernels, const at::Tensor& values,
                   const Slot& slot) {
  const Cell cell{storage_of(at::kChar, slot.moment)};
  const at::Tensor stored =
      values.new_empty({cell.bytes(values.numel())}, at::kChar);
  store_in(kernels, cell, {}, stored, values);
  return stored;
}

}  // namespace costep::detail
