#pragma once

#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include "tests/ranks.h"

namespace costep::testing {

using Tensors = std::vector<at::Tensor>;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;
using namespace std::chrono_literals;

/// A test on each back end, at 1, 2, 3, 4 and 8 ranks.
class EveryWorld : public ::testing::TestWithParam<std::tuple<Ranks, int>> {
 protected:
  /// Chunks are small, so that modest tensors take many.
  static void on_ranks(const std::function<void(Group)>& body) {
    run_ranks(std::get<0>(GetParam()), std::get<1>(GetParam()), body,
              {.timeout = 1min, .chunk_bytes = 2048});
  }
};

inline auto every_world(const std::vector<int>& sizes = {1, 2, 3, 4, 8}) {
  return ::testing::Combine(::testing::ValuesIn(all_kinds()),
                            ::testing::ValuesIn(sizes));
}

inline std::string world_name(
    const ::testing::TestParamInfo<std::tuple<Ranks, int>>& info) {
  return name_of(std::get<0>(info.param)) +
         std::to_string(std::get<1>(info.param));
}

/// Small whole numbers that differ by place and by `seed`, so that every order
/// of summation gives the same result.
inline at::Tensor sample(std::int64_t seed, std::int64_t count,
                         at::ScalarType dtype = at::kFloat) {
  return (at::arange(count) * (2 * seed + 7) + 13 * seed)
      .remainder(1009)
      .sub(500)
      .to(dtype);
}

/// `make(r)` for each rank r.
inline Tensors each_rank(const Group& group,
                         const std::function<at::Tensor(int)>& make) {
  Tensors tensors;
  for (int rank = 0; rank < group.size(); ++rank) {
    tensors.push_back(make(rank));
  }
  return tensors;
}

inline ::testing::AssertionResult same(const at::Tensor& actual,
                                       const at::Tensor& expected) {
  if (actual.scalar_type() == expected.scalar_type() &&
      actual.equal(expected)) {
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure()
         << "got " << actual.sizes() << " " << actual.flatten().slice(0, 0, 12)
         << ", expected " << expected.sizes() << " "
         << expected.flatten().slice(0, 0, 12);
}

/// Matches a callable that throws Error with all of `words` in its message.
template <class Error, class... Words>
auto throws(const Words&... words) {
  return ThrowsMessage<Error>(AllOf(HasSubstr(words)...));
}

}  // namespace costep::testing
