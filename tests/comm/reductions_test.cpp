#include "tests/comm/fixture.h"

namespace costep::testing {
namespace {

using Reductions = EveryWorld;

/// What `op` makes of the ranks' tensors, by ATen, or nothing if it is refused.
at::Tensor reduced_by_aten(const Tensors& all, ReduceOp::Kind op) {
  const at::ScalarType dtype = all[0].scalar_type();
  const bool integral = c10::isIntegralType(dtype, /*includeBool=*/true);
  const bool bitwise = op >= ReduceOp::kBand && op <= ReduceOp::kBxor;
  const bool scales = op == ReduceOp::kAvg || op == ReduceOp::kPremulSum;
  if ((integral ? scales : bitwise) ||
      (all[0].is_complex() && (op == ReduceOp::kMin || op == ReduceOp::kMax))) {
    return {};
  }
  const at::ScalarType wide =
      integral ? at::kLong
               : (all[0].is_complex() ? at::kComplexDouble : at::kDouble);
  at::Tensor result = all[0].to(wide);
  for (const at::Tensor& next : at::TensorList(all).slice(1)) {
    const at::Tensor x = next.to(wide);
    switch (op) {
      case ReduceOp::kProduct:
        result = result * x;
        break;
      case ReduceOp::kMin:
        result = at::minimum(result, x);
        break;
      case ReduceOp::kMax:
        result = at::maximum(result, x);
        break;
      case ReduceOp::kBand:
        result = result.bitwise_and(x);
        break;
      case ReduceOp::kBor:
        result = result.bitwise_or(x);
        break;
      case ReduceOp::kBxor:
        result = result.bitwise_xor(x);
        break;
      default:
        result = result + x;
    }
  }
  return (scales ? result / (op == ReduceOp::kAvg ? std::ssize(all) : 2)
                 : result)
      .to(dtype);
}

TEST_P(Reductions, EveryOperationOnEveryDtype) {
  on_ranks([](Group group) {
    for (const at::ScalarType dtype :
         {at::kFloat, at::kDouble, at::kBFloat16, at::kHalf, at::kComplexFloat,
          at::kComplexDouble, at::kBool, at::kByte, at::kChar, at::kShort,
          at::kInt, at::kLong, at::kUInt16}) {
      const Tensors all = each_rank(group, [&](int r) {
        const at::Tensor values = sample(r, 600, at::kLong).remainder(5).sub(2);
        return (c10::isComplexType(dtype)
                    ? at::complex(values.to(at::kDouble),
                                  values.roll(1).to(at::kDouble))
                    : values)
            .to(dtype);
      });
      for (int kind = ReduceOp::kSum; kind <= ReduceOp::kPremulSum; ++kind) {
        SCOPED_TRACE(c10::str(dtype, ", operation ", kind));
        const ReduceOp op = kind == ReduceOp::kPremulSum
                                ? ReduceOp::premul_sum(0.5)
                                : static_cast<ReduceOp::Kind>(kind);
        const at::Tensor expected = reduced_by_aten(all, op.kind);
        const at::Tensor x = all[group.rank()].clone();
        if (!expected.defined()) {
          EXPECT_THAT([&] { group.all_reduce(x, op); },
                      throws<UsageError>("not defined for"));
          continue;
        }
        group.all_reduce(x, op);
        // A mean of three rounds once a host.
        const double tolerance = kind == ReduceOp::kAvg && group.size() == 3
                                     ? (x.itemsize() == 2 ? 1e-2 : 1e-6)
                                     : 0;
        EXPECT_TRUE(
            x.to(at::kComplexDouble)
                .allclose(expected.to(at::kComplexDouble), 0, tolerance));
      }
    }
  });
}

TEST_P(Reductions, ExtremesKeepANan) {
  on_ranks([](Group group) {
    const at::Tensor x = at::zeros({group.size()});
    x[group.rank()] = NAN;
    group.all_reduce(x, ReduceOp::kMax);
    EXPECT_TRUE(x.isnan().all().item<bool>());
  });
}

TEST_P(Reductions, ReplicasAreBitIdenticalAndLocalSumsRunInRankOrder) {
  on_ranks([](Group group) {
    for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
      for (const std::int64_t count : {50, 5000}) {
        const Tensors all = each_rank(
            group, [&](int r) { return sample(r, count).sin().to(dtype); });
        const at::Tensor x = all[group.rank()].clone();
        group.all_reduce(x);
        const at::Tensor first = x.clone();
        group.broadcast(first, 0);
        EXPECT_TRUE(same(x, first));
        at::Tensor ordered = at::zeros({count});
        for (const at::Tensor& next : all) {
          ordered += next;
        }
        EXPECT_TRUE(!group.shares_memory() || same(x, ordered.to(dtype)));
      }
    }
  });
}

TEST_P(Reductions, Sparse) {
  on_ranks([](Group group) {
    // Rank 1 has no entries, and the others repeat one.
    const Tensors all = each_rank(group, [](int r) {
      const at::Tensor rows =
          at::tensor({r, 9, r}, at::kLong).slice(0, 0, r == 1 ? 0 : 3);
      return at::_sparse_coo_tensor_unsafe(
          rows.unsqueeze(0), sample(r, 4 * rows.numel()).view({-1, 4}),
          {10, 4});
    });
    const at::Tensor sum = at::stack(each_rank(group, [&](int r) {
                             return all[r].to_dense();
                           })).sum(0);
    for (const auto op : {ReduceOp::kSum, ReduceOp::kAvg}) {
      const at::Tensor x = all[group.rank()].clone();
      group.all_reduce(x, op);
      EXPECT_TRUE(x.is_coalesced());
      EXPECT_TRUE(x.to_dense().allclose(
          op == ReduceOp::kAvg ? sum / group.size() : sum));
    }
    EXPECT_THAT([&] { group.all_reduce(all[0], ReduceOp::kMax); },
                throws<UsageError>("sparse", "max"));
  });
}

INSTANTIATE_TEST_SUITE_P(, Reductions, every_world(), world_name);

TEST(Means, ThatOfEqualValuesIsThatValue) {
  for (const Ranks kind : all_kinds()) {
    run_ranks(kind, 7, [](const Group& group) {
      for (const at::ScalarType dtype :
           {at::kBFloat16, at::kHalf, at::kFloat, at::kDouble}) {
        for (const std::int64_t count : {9, 5003}) {
          const at::Tensor same =
              at::arange(count, at::kDouble).sin().to(dtype);
          const at::Tensor mean = same.clone();
          group.all_reduce(mean, ReduceOp::kAvg);
          EXPECT_TRUE(mean.equal(same)) << dtype << " on " << group.size();
        }
      }
    });
  }
}

}  // namespace
}  // namespace costep::testing
