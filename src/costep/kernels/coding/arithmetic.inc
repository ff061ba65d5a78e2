// The arithmetic of coding.h, in integer operations on the bits of float32, so
// that it gives the same result everywhere. It is included once for each number
// type: SIMD vectors, a GPU's scalars, and tensors. Each defines Floats, Words
// of 32 bits that wrap, COSTEP_TARGET, and
//
//   bits_of(Floats), from_bits(Words)   the same bits as the other type;
//   to_real(Words), to_whole(Floats)    the same number, rounded toward zero;
//   constant(number)                    as Words;
//   least(a, b), most(a, b)             of a and b as signed numbers;
//   below(a, b)                         all ones if a is the lesser, or else 0.
//
// Words may shift either way, so negative ones are masked afterwards.

inline constexpr int kInfinity = 0x7f800000;
inline constexpr int kNotANumber = 0x7fc00000;

/// The noise that rounds to the nearest.
inline constexpr int kHalfway = 0x8000;

/// The bits of the absolute value. As integers these keep their order.
COSTEP_TARGET inline Words size_of(const Floats& value) {
  return bits_of(value) & 0x7fffffff;
}

COSTEP_TARGET inline Words finite_size_of(const Floats& value) {
  const Words size = size_of(value);
  return size & below(size, constant(kInfinity));
}

/// The *seed* of an element is its position times this, plus the key.
inline constexpr int kSeedStep = 0x61c88647;

/// 16 bits that are uniform for any position, if the key is.
COSTEP_TARGET inline Words noise_of(const Words& seed) {
  return (((seed ^ ((seed >> 16) & 0xffff)) * 0x2c1b3c6d) >> 16) & 0xffff;
}

/// One of the two bfloat16 numbers around `value`, the nearer the likelier.
COSTEP_TARGET inline Floats dither_bfloat16(const Floats& value,
                                            const Words& noise) {
  const Words size = size_of(value);
  return from_bits(((least(size, constant(kNotANumber)) + noise) & 0x7fff0000) |
                   (bits_of(value) ^ size));
}

/// The same for float16. Its smallest numbers are evenly spaced, as are those
/// of float32 from 2^-14 to 2^-13, so they are rounded there.
COSTEP_TARGET inline Floats dither_half(const Floats& value,
                                        const Words& noise) {
  const Words size = size_of(value);
  const Words smallest = constant(0x38800000);
  const Floats lift = from_bits(smallest & below(size, smallest));
  const Words lifted =
      bits_of(from_bits(least(size, constant(kNotANumber))) + lift);
  const Floats rounded = from_bits((lifted + (noise >> 3)) & 0x7fffe000) - lift;
  return from_bits(bits_of(rounded) | (bits_of(value) ^ size));
}

/// A signed code has a sign, and about 126 sqrt(size / scale). The code of a
/// square is about 254 (size / scale)^(1/4). So typical values keep 5 or 6
/// bits.
/// Halving a number's bits takes those roots, as a line between powers of two.
/// The next code up is for what is not finite: NaN, or an infinite square.
template <bool kSigned>
struct Code {
  static constexpr int kRoots = kSigned ? 1 : 2;
  static constexpr int kSpecial = kSigned ? 127 : 255;
  static constexpr int kTopBits = kSigned ? 0x42fc0000 : 0x437e0000;

  /// A second moment is divided by. It stays above the noise of a first one.
  static constexpr int kLeastSquare = 4;

  /// A second moment changes slowly, and would be rounded anew in each step if
  /// its scale moved. So that is a power of two, half a code above `largest`.
  static COSTEP_TARGET Words scale_for(const Words& largest) {
    if constexpr (kSigned) {
      return largest;
    } else {
      return (least(largest + (1 << 17), constant(kInfinity - 1)) | 0x7fffff) +
             1;
    }
  }

  /// kFinite promises that `value` is, which is faster.
  template <bool kFinite = false>
  static COSTEP_TARGET Words encode(const Floats& value, const Words& scale,
                                    const Words& noise) {
    const Words size = kFinite ? size_of(value) : finite_size_of(value);
    const Words offset = (kTopBits + (16 << 23)) - (scale >> kRoots);
    Words code = (to_whole(from_bits((size >> kRoots) + offset)) + noise) >> 16;
    if constexpr (!kSigned) {  // Only 0 becomes 0.
      code = least(most(code, constant(kLeastSquare)), size);
    }
    if constexpr (!kFinite) {
      code = code | (below(constant(kInfinity - 1), size_of(value)) & kSpecial);
    }
    if constexpr (kSigned) {
      code = code | ((bits_of(value) >> 24) & 128);
    }
    return code;
  }

  static COSTEP_TARGET Floats decode(const Words& byte, const Words& scale) {
    const Words code = kSigned ? byte & kSpecial : byte;
    const Words special = below(constant(kSpecial - 1), code) &
                          (kSigned ? kNotANumber : kInfinity);
    Words bits = ((bits_of(to_real(code)) - kTopBits) << kRoots) + scale;
    // That is negative where it underflows.
    bits = most(bits & below(constant(0), code), special);
    if constexpr (kSigned) {
      bits = bits | ((byte & 128) << 24);
    }
    return from_bits(bits);
  }
};
