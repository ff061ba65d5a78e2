// Prints, a line each: rule, workload, LibTorch's seconds a step, and costep's.

#include <ATen/Parallel.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <cstdio>

#include "costep/optim.h"
#include "timing.h"

namespace {

using Tensors = std::vector<at::Tensor>;

/// Tensors of the sizes that optimizer.py uses.
Tensors parameters(std::string_view workload) {
  std::vector<std::int64_t> sizes(1000, 256);
  if (workload == "large") {
    sizes = {12000 * 512};
    for (int layer = 0; layer < 6; ++layer) {
      sizes.insert(sizes.end(),
                   {1536 * 512, 1536, 512 * 512, 2048 * 512, 2048, 512 * 2048});
      sizes.insert(sizes.end(), 6, 512);
    }
  }
  Tensors params;
  for (const std::int64_t size : sizes) {
    params.push_back(at::randn({size}).requires_grad_());
    params.back().mutable_grad() = at::randn({size});
  }
  return params;
}

template <class Peer>
void compare(const costep::AnyRule& rule, const char* workload) {
  const Tensors params = parameters(workload);
  Peer peer(params, rule.lr());
  costep::Optimizer ours(params, rule);
  const auto seconds = costep::benchmarks::alternate(
      {[&] { peer.step(); }, [&] { ours.step(); }}, 7,
      params.size() > 100 ? 10 : 1);
  std::printf("%s %s %g %g\n", std::string(rule.name()).c_str(), workload,
              seconds[0], seconds[1]);
}

}  // namespace

int main() try {
  at::set_num_threads(1);
  compare<torch::optim::AdamW>(costep::AdamW{}, "large");
  compare<torch::optim::AdamW>(costep::AdamW{}, "many");
  compare<torch::optim::SGD>(costep::SGD{}, "large");
  compare<torch::optim::Adagrad>(costep::Adagrad{}, "large");
  compare<torch::optim::RMSprop>(costep::RMSprop{}, "large");
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
