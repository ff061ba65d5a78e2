#pragma once

// The contract of an update rule. A rule is an aggregate of options with
//
//   kName         the optimizer's name;
//   lr            the learning rate, a double;
//   options(f)    calls f(name, member, range), f(name, flag) or
//                 f(name, text, {choices}) per option;
//   slots()       a std::array of Slot: its per-element state;
//   Update<T>     the step's constants in precision T, built from the rule and
//                 a Progress, and callable as update(param, grad, state).
//
// The update is a template over the number type V, which may be a SIMD vector,
// a scalar on a GPU or a whole tensor. It can use + - * /, comparisons with
// where(), sqrt, abs, min and max, and a T converts to V. A rule may add
//
//   maximize      a flag; the driver then negates the gradient;
//   conflict()    why the options contradict each other, or nullptr;
//   sparse()      what a sparse gradient means (by default it is refused);
//   kCountsSteps  false if the state has no "step";
//   kScalarName   one more number per parameter, which starts at 1 and becomes
//                 advance(scalar, step) in each step;
//   kCarried      or else the names of two numbers, which carry(step) works out
//                 at the end of each step, and for step 0, for the next one.
//
// A rule that needs more than one element at a time follows tensor_rule.h.

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#ifdef __CUDACC__
#define COSTEP_HOST_DEVICE __host__ __device__
#else
#define COSTEP_HOST_DEVICE
#endif

namespace costep {

/// The most per-element state tensors that a rule can have.
inline constexpr int kMaxSlots = 4;

/// What a slot holds, if the option `state_dtype` may apply to it.
enum class Moment : std::uint8_t {
  kNone,
  kFirst,   ///< an average of gradients
  kSecond,  ///< an average of their squares
};

/// One tensor of a parameter's state. An unused slot is not allocated.
struct Slot {
  const char* name = nullptr;
  bool used = true;
  double initial = 0;
  Moment moment = Moment::kNone;
};

/// The numbers that a rule keeps for each parameter, besides its step.
using Scalars = std::array<float, 2>;

/// For the rules of tensor_rule.h.
struct WholeTensor;
using Extents = std::span<const std::int64_t>;
using Shape = std::vector<std::int64_t>;

/// Where one parameter stands in the step being taken.
struct Progress {
  double step = 1;     ///< 1 in the first step
  double scalar = 1;   ///< the rule's scalar, already advanced
  bool fresh = false;  ///< a slot was created for this step
  Scalars carried{};   ///< as the last step left them

  /// Compares bits, so that a NaN from a damaged state equals itself.
  bool operator==(const Progress& other) const {
    using Bits = std::uint64_t;
    return std::bit_cast<Bits>(step) == std::bit_cast<Bits>(other.step) &&
           std::bit_cast<Bits>(scalar) == std::bit_cast<Bits>(other.scalar) &&
           std::bit_cast<Bits>(carried) == std::bit_cast<Bits>(other.carried) &&
           fresh == other.fresh;
  }

  /// The bias correction of a moving average: 1 - beta^step.
  double debias(double beta) const { return 1 - std::pow(beta, step); }
};

/// What a rule does with a sparse gradient.
enum class Sparse : std::uint8_t {
  kRefused,
  kRows,       ///< updates the rows that the gradient names
  kRowsOnly,   ///< the same, and dense gradients are refused
  kDensified,  ///< absent rows move too, as under a zero gradient
};

/// The values an option may take. NaN lies in no range.
struct Range {
  double low = 0;
  double high = std::numeric_limits<double>::infinity();
  bool open_low = false;
  bool open_high = true;
};

inline constexpr Range kNonNegative{};
inline constexpr Range kPositive{.open_low = true};
inline constexpr Range kBelowOne{.high = 1};
inline constexpr Range kUpToOne{.high = 1, .open_high = false};
inline constexpr Range kUpToInfinity{.open_high = false};
inline constexpr Range kFinite{.low = -kNonNegative.high, .open_low = true};

/// An exponential moving average: `weight` is the share of the new value.
template <class V, class T>
COSTEP_HOST_DEVICE V blend(const V& average, const V& value, T weight) {
  return average + weight * (value - average);
}

/// -1, 0 or 1; 0 for NaN, as in torch.sign.
template <class V>
COSTEP_HOST_DEVICE V sign(const V& x) {
  return where(x > V(0), V(1), where(x < V(0), V(-1), V(0)));
}

/// Weight decay: an L2 term in the gradient or, decoupled, a shrinking of the
/// parameter.
template <class T>
struct WeightDecay {
  T l2;
  T keep;

  WeightDecay(double decay, double lr, bool decoupled = false)
      : l2(decoupled ? 0 : decay), keep(decoupled ? 1 - lr * decay : 1) {}

  template <class V>
  COSTEP_HOST_DEVICE void operator()(V& param, V& grad) const {
    if (l2 != 0) {
      grad = grad + l2 * param;
    } else {
      param = keep * param;
    }
  }
};

}  // namespace costep
