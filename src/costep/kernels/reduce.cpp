#include "costep/kernels/reduce.h"

#include <functional>

#include "costep/detail/kernels/targets.h"

namespace costep::kernels {
namespace {

using c10::ScalarType;

/// The addresses of one call's buffers.
struct Buffers {
  Copies sources;
  Copies targets;
  std::int64_t size;
};

/// Folds values stored as S in the precision A, a cache-resident block at a
/// time.
template <class S, class A, class Fold>
void fold(const Buffers& buffers, const Fold& combine,
          std::int32_t divisor = 1) {
  constexpr std::int64_t kBlock = 256;
  std::array<A, kBlock> folded{};
  for (std::int64_t at = 0; at < buffers.size; at += kBlock) {
    const std::int64_t count = std::min(kBlock, buffers.size - at);
    const auto block = [&](std::ptrdiff_t address) {
      return displace<S>(nullptr, address) + at;
    };
    std::copy_n(block(buffers.sources[0]), count, folded.begin());
    for (const std::ptrdiff_t source : buffers.sources.subspan(1)) {
      const S* from = block(source);
      for (std::int64_t i = 0; i < count; ++i) {
        folded[i] = combine(folded[i], static_cast<A>(from[i]));
      }
    }
    if constexpr (std::is_floating_point_v<A>) {
      for (std::int64_t i = 0; divisor != 1 && i < count; ++i) {
        folded[i] /= static_cast<A>(divisor);
      }
    }
    for (const std::ptrdiff_t target : buffers.targets) {
      std::copy_n(folded.begin(), count, block(target));
    }
  }
}

// A NaN on either side is the result, as in torch.minimum and torch.maximum.
constexpr auto kLesser = [](auto a, auto b) { return a < b || a != a ? a : b; };
constexpr auto kGreater = [](auto a, auto b) {
  return a > b || a != a ? a : b;
};

/// In float64, which leaves no error in any narrower type.
template <class S>
void weigh(const Buffers& buffers, std::span<const double> shares) {
  for (std::int64_t i = 0; i < buffers.size; ++i) {
    const auto value = [&](std::size_t k) {
      return static_cast<double>(displace<S>(nullptr, buffers.sources[k])[i]);
    };
    double mean = 0;
    bool are_equal = true;
    for (std::size_t k = 0; k < shares.size(); ++k) {
      mean += shares[k] * value(k);
      are_equal &= value(k) == value(0);
    }
    const auto result = static_cast<Compute<S>>(are_equal ? value(0) : mean);
    for (const std::ptrdiff_t target : buffers.targets) {
      displace<S>(nullptr, target)[i] = static_cast<S>(result);
    }
  }
}

template <class S>
void add_up(Isa isa, const Reduction& reduction, const Buffers& buffers) {
  using A = Compute<S>;
  const int divisor =
      reduction.is_mean ? static_cast<int>(buffers.sources.size()) : 1;
  if (!reduction.shares.empty()) {
    weigh<S>(buffers, reduction.shares);
  } else if constexpr (sizeof(S) == 1) {
    fold<S, A>(buffers, std::plus{}, divisor);
  } else {
    with_target(isa, [&](auto target) {
      // Half precision has room to spare in float32.
      constexpr bool kRounds = std::is_same_v<S, A>;
      if (kRounds && divisor > kMostExactTerms) {
        sum<S, kRounds>(target, buffers.sources, buffers.targets, divisor,
                        buffers.size);
      } else {
        sum<S, false>(target, buffers.sources, buffers.targets, divisor,
                      buffers.size);
      }
    });
  }
}

template <class S>
void reduce_floats(Isa isa, const Reduction& reduction,
                   const Buffers& buffers) {
  using A = Compute<S>;
  switch (reduction.combine) {
    case Combine::kProduct:
      return fold<S, A>(buffers, std::multiplies{});
    case Combine::kMin:
      return fold<S, A>(buffers, kLesser);
    case Combine::kMax:
      return fold<S, A>(buffers, kGreater);
    default:
      add_up<S>(isa, reduction, buffers);
  }
}

template <class S>
void reduce_integers(Combine combine, const Buffers& buffers) {
  using U = std::make_unsigned_t<S>;  // wraps around where S would overflow
  switch (combine) {
    case Combine::kSum:
      return fold<U, U>(buffers, std::plus{});
    case Combine::kProduct:
      return fold<U, U>(buffers, [](U a, U b) { return 1U * a * b; });
    case Combine::kMin:
      return fold<S, S>(buffers, kLesser);
    case Combine::kMax:
      return fold<S, S>(buffers, kGreater);
    case Combine::kAnd:
      return fold<U, U>(buffers, std::bit_and{});
    case Combine::kOr:
      return fold<U, U>(buffers, std::bit_or{});
    case Combine::kXor:
      return fold<U, U>(buffers, std::bit_xor{});
  }
}

template <class T>
void reduce_complex(Isa isa, const Reduction& reduction, Buffers buffers) {
  if (reduction.combine == Combine::kProduct) {
    fold<c10::complex<T>, c10::complex<Compute<T>>>(buffers, std::multiplies{});
  } else {
    buffers.size *= 2;
    reduce_floats<T>(isa, reduction, buffers);
  }
}

}  // namespace

bool can_reduce(Combine combine, ScalarType dtype) {
  switch (dtype) {
    case ScalarType::ComplexFloat:
    case ScalarType::ComplexDouble:
      return combine <= Combine::kProduct;
    case ScalarType::Float:
    case ScalarType::Double:
    case ScalarType::BFloat16:
    case ScalarType::Half:
    case ScalarType::Float8_e4m3fn:
    case ScalarType::Float8_e5m2:
      return combine <= Combine::kMax;
    default:
      return c10::isIntegralType(dtype, /*includeBool=*/true);
  }
}

void reduce(Isa isa, const Reduction& reduction, ScalarType dtype,
            std::span<const std::intptr_t> sources,
            std::span<const std::intptr_t> targets, std::int64_t size) {
  const Buffers buffers{sources, targets, size};
  const Combine combine = reduction.combine;
  switch (dtype) {
    case ScalarType::Float:
      return reduce_floats<float>(isa, reduction, buffers);
    case ScalarType::Double:
      return reduce_floats<double>(isa, reduction, buffers);
    case ScalarType::BFloat16:
      return reduce_floats<c10::BFloat16>(isa, reduction, buffers);
    case ScalarType::Half:
      return reduce_floats<c10::Half>(isa, reduction, buffers);
    case ScalarType::Float8_e4m3fn:
      return reduce_floats<c10::Float8_e4m3fn>(isa, reduction, buffers);
    case ScalarType::Float8_e5m2:
      return reduce_floats<c10::Float8_e5m2>(isa, reduction, buffers);
    case ScalarType::ComplexFloat:
      return reduce_complex<float>(isa, reduction, buffers);
    case ScalarType::ComplexDouble:
      return reduce_complex<double>(isa, reduction, buffers);
    case ScalarType::Bool:
      return reduce_integers<std::uint8_t>(
          combine == Combine::kSum ? Combine::kOr : combine, buffers);
    case ScalarType::Char:
      return reduce_integers<std::int8_t>(combine, buffers);
    case ScalarType::Short:
      return reduce_integers<std::int16_t>(combine, buffers);
    case ScalarType::Int:
      return reduce_integers<std::int32_t>(combine, buffers);
    case ScalarType::Long:
      return reduce_integers<std::int64_t>(combine, buffers);
    case ScalarType::Byte:
      return reduce_integers<std::uint8_t>(combine, buffers);
    case ScalarType::UInt16:
      return reduce_integers<std::uint16_t>(combine, buffers);
    case ScalarType::UInt32:
      return reduce_integers<std::uint32_t>(combine, buffers);
    case ScalarType::UInt64:
      return reduce_integers<std::uint64_t>(combine, buffers);
    default:
      TORCH_INTERNAL_ASSERT(false, "no reduction for ", dtype);
  }
}

}  // namespace costep::kernels
