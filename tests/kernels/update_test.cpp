// The fused kernels of each instruction set, against the same rule applied to
// one element at a time with c10's own conversions. The formulas themselves are
// compared with PyTorch's in tests/optim.

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <random>
#include <vector>

#include "costep/kernels/copy.h"
#include "costep/kernels/driver.h"
#include "costep/kernels/scalar.h"
#include "costep/optim/rules.h"

namespace costep::kernels {
namespace {

constexpr Progress kNow{.step = 7, .scalar = 0.25};
constexpr double kScale = 0.37;

std::mt19937 seeded(std::uint32_t seed) { return std::mt19937(seed); }

template <class S>
std::vector<S> random_values(std::mt19937& random, std::size_t size, double low,
                             double high) {
  std::uniform_real_distribution<double> uniform(low, high);
  std::vector<S> values(size);
  for (S& value : values) {
    value = static_cast<S>(uniform(random));
  }
  return values;
}

template <class S>
bool same_bits(const std::vector<S>& a, const std::vector<S>& b) {
  return std::memcmp(a.data(), b.data(), a.size() * sizeof(S)) == 0;
}

/// The buffers of one span, each with one element to spare at either end.
template <class P, class S>
struct Buffers {
  std::int64_t size;
  std::vector<P> param, grad;
  std::vector<float> master;
  std::array<std::vector<S>, kMaxSlots> slots;

  explicit Buffers(std::int64_t count) : size(count) {
    std::mt19937 random = seeded(count);
    master = random_values<float>(random, size + 2, -2, 2);
    param.assign(master.begin(), master.end());
    grad = random_values<P>(random, size + 2, -1, 1);
    for (std::vector<S>& slot : slots) {
      slot = random_values<S>(random, size + 2, 0.3, 0.5);
    }
  }

  Span span(const AnyRule& rule) {
    Span span{
        .size = size, .param = &param[1], .grad = &grad[1], .progress = kNow};
    for (int k = 0; k < kMaxSlots; ++k) {
      span.slots[k] = rule.erased().slots[k].used ? &slots[k][1] : nullptr;
    }
    span.master = std::is_same_v<P, S> ? nullptr : &master[1];
    return span;
  }

  template <class Rule>
  void update_each(const Rule& rule) {
    using T = std::conditional_t<std::is_same_v<P, double>, double, float>;
    const typename Rule::template Update<T> update(rule, kNow);
    for (std::int64_t i = 1; i <= size; ++i) {
      Scalar<T> value = std::is_same_v<P, S> ? T(param[i]) : T(master[i]);
      std::array<Scalar<T>, kMaxSlots> state;
      for (int k = 0; k < kMaxSlots; ++k) {
        state[k] = T(slots[k][i]);
      }
      update(value, Scalar<T>(T(kScale) * T(grad[i])), state.data());
      for (int k = 0; k < kMaxSlots; ++k) {
        slots[k][i] = state[k].value;
      }
      param[i] = value.value;
      master[i] = std::is_same_v<P, S> ? master[i] : value.value;
    }
  }

  bool operator==(const Buffers& other) const {
    return same_bits(param, other.param) && same_bits(grad, other.grad) &&
           same_bits(master, other.master) &&
           std::ranges::equal(slots, other.slots, same_bits<S>);
  }
};

template <class P, class S, class Rule>
void expect_scalar_bits(const Rule& rule, Format format) {
  const AnyRule any = rule;
  for (const std::int64_t size : {0, 1, 3, 8, 15, 16, 17, 33, 257, 16519}) {
    Buffers<P, S> expected(size);
    expected.update_each(rule);
    for (const Isa isa : supported_isas()) {
      Buffers<P, S> actual(size);
      const Span span = actual.span(any);
      any.erased().update(isa, format, kScale, {&span, 1});
      EXPECT_TRUE(actual == expected)
          << Rule::kName << " on " << name_of(isa) << ", format "
          << static_cast<int>(format) << ", size " << size;
    }
  }
}

void expect_scalar_bits(const auto& rule) {
  expect_scalar_bits<float, float>(rule, Format::kFloat);
  expect_scalar_bits<double, double>(rule, Format::kDouble);
  expect_scalar_bits<c10::BFloat16, c10::BFloat16>(rule, Format::kBFloat16);
  expect_scalar_bits<c10::Half, c10::Half>(rule, Format::kHalf);
  expect_scalar_bits<c10::BFloat16, float>(rule, Format::kBFloat16Master);
  expect_scalar_bits<c10::Half, float>(rule, Format::kHalfMaster);
}

TEST(Kernels, EveryInstructionSetGivesTheBitsOfScalarCode) {
  expect_scalar_bits(SGD{.lr = 0.1});
  expect_scalar_bits(
      SGD{.lr = 0.1, .momentum = 0.9, .weight_decay = 0.1, .nesterov = true});
  expect_scalar_bits(Adam{.lr = 0.1, .weight_decay = 0.1, .amsgrad = true});
  expect_scalar_bits(AdamW{.lr = 0.1});
  expect_scalar_bits(Adagrad{.lr = 0.1, .lr_decay = 0.1});
  expect_scalar_bits(Adadelta{});
  expect_scalar_bits(RMSprop{.momentum = 0.5, .centered = true});
  expect_scalar_bits(Rprop{});
  expect_scalar_bits(Adamax{.lr = 0.1});
  expect_scalar_bits(NAdam{.lr = 0.1});
  expect_scalar_bits(RAdam{.lr = 0.1});
  expect_scalar_bits(SparseAdam{.lr = 0.1});
}

TEST(Kernels, NotANumberSurvivesRoundingToBFloat16) {
  for (const Isa isa : supported_isas()) {
    // Rounding the largest payload up would carry into the sign, and give zero.
    std::array<float, 1> master{std::bit_cast<float>(0x7fffffffU)};
    std::array<c10::BFloat16, 1> param{master[0]};
    const std::array<c10::BFloat16, 1> grad{1.0F};
    const Span span{.size = 1,
                    .param = param.data(),
                    .grad = grad.data(),
                    .master = master.data()};
    AnyRule(SGD{}).erased().update(isa, Format::kBFloat16Master, 1, {&span, 1});
    EXPECT_TRUE(std::isnan(static_cast<float>(param[0])));
  }
}

TEST(Kernels, BFloat16RoundsTiesToEven) {
  // Half a unit in the last place, and a little more and less, off each number.
  std::vector<c10::BFloat16> before;
  for (int bits = 0x3f81; bits < 0x4000; ++bits) {
    before.emplace_back(bits, c10::BFloat16::from_bits());
  }
  const std::vector<c10::BFloat16> grad(before.size(), 1.0F);
  for (const Isa isa : supported_isas()) {
    for (const float lr : {0x1p-8F - 0x1p-23F, 0x1p-8F, 0x1p-8F + 0x1p-23F}) {
      std::vector<c10::BFloat16> param = before;
      const Span span{.size = std::ssize(param),
                      .param = param.data(),
                      .grad = grad.data()};
      AnyRule(SGD{.lr = lr})
          .erased()
          .update(isa, Format::kBFloat16, 1, {&span, 1});
      for (std::size_t i = 0; i < param.size(); ++i) {
        EXPECT_EQ(param[i].x,
                  c10::BFloat16(static_cast<float>(before[i]) - lr).x);
      }
    }
  }
}

TEST(Kernels, CopiesPastTheCacheAtAnyAlignment) {
  std::mt19937 random = seeded(3);
  const auto from = random_values<std::uint8_t>(random, 300, 1, 255);
  for (const std::size_t bytes : {0, 5, 16, 257}) {
    for (std::size_t start = 0; start < 17; ++start) {
      std::vector<std::uint8_t> actual(300);
      std::vector<std::uint8_t> expected(300);
      copy_past_cache(&actual[start], &from[3], bytes);
      std::copy_n(&from[3], bytes, &expected[start]);
      EXPECT_EQ(actual, expected);
    }
  }
}

TEST(Driver, NormIsAccurateAndHasTheSameBitsEverywhere) {
  std::mt19937 random = seeded(2);
  const auto values = random_values<float>(random, 200003, -1, 1);
  double expected = 0;
  for (const double value : values) {
    expected += 4 * value * value;
  }
  const std::array<Span, 2> spans{
      {{.size = 77, .grad = values.data()},
       {.size = std::ssize(values) - 77, .grad = &values[77]}}};
  const double first = squared_norm(Isa::kPortable, Format::kFloat, 2, spans);
  EXPECT_NEAR(first, expected, 1e-6 * expected);
  for (const Isa isa : supported_isas()) {
    EXPECT_EQ(squared_norm(isa, Format::kFloat, 2, spans), first);
  }
}

TEST(Driver, ThreadsVisitEachElementOnce) {
  const std::array<std::int64_t, 5> sizes{100001, 0, 5, 32768, 70000};
  std::vector<float> visits(100001 + 5 + 32768 + 70000);
  std::vector<Span> spans;
  float* next = visits.data();
  for (const std::int64_t size : sizes) {
    spans.push_back({.size = size, .param = next, .grad = next});
    next += size;
  }
  share_out(Format::kFloat, std::nullopt, spans,
            [](std::span<const Span> share) {
              for (const Span& span : share) {
                std::for_each_n(static_cast<float*>(span.param), span.size,
                                [](float& count) { ++count; });
              }
            });
  EXPECT_EQ(std::ranges::count(visits, 1.0F), std::ssize(visits));
}

}  // namespace
}  // namespace costep::kernels
