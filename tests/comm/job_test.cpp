// What test_jobs.py starts under each launcher. Alone, it is a job of one rank.

#include <iostream>

#include "tests/comm/fixture.h"

namespace costep::testing {
namespace {

/// A small network's weights after 20 steps on `rows`, with `average` applied
/// to each gradient.
at::Tensor trained(const at::Tensor& rows,
                   const std::function<void(const Tensors&)>& average) {
  const at::Tensor hidden =
      sample(1, 6 * 16).sin().view({6, 16}).requires_grad_();
  const at::Tensor output = sample(2, 16).cos().requires_grad_();
  for (int step = 0; step < 20; ++step) {
    (rows.mm(hidden).tanh().mv(output) - rows.sum(1))
        .square()
        .mean()
        .backward();
    average({hidden.grad(), output.grad()});
    for (const at::Tensor& weight : {hidden, output}) {
      weight.detach().sub_(weight.grad(), 0.01);
      weight.mutable_grad().reset();
    }
  }
  return at::cat({hidden.flatten(), output}).detach();
}

TEST(Job, TrainsAsOneProcessDoes) {
  Group::from_env().barrier();  // a job may meet more than once
  const Group world = Group::from_env();
  const at::Tensor rows = sample(3, 24 * 6).sin().view({24, 6});
  const at::Tensor weights = trained(
      rows.chunk(world.size())[world.rank()], [&](const Tensors& grads) {
        world.all_reduce_coalesced(grads, ReduceOp::kAvg);
      });
  EXPECT_TRUE(
      weights.allclose(trained(rows, [](const Tensors&) {}), 1e-5, 1e-6));
  std::cout << c10::str("trained as ", world.rank(), " of ", world.size(),
                        " on ", world.backend(), "\n");
}

}  // namespace
}  // namespace costep::testing
