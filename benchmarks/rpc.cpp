// Times RPC from C++ on two workers, and prints "NAME SECONDS" lines for
// rpc.py.

#include "costep/rpc.h"

#include <ATen/ops/linear.h>
#include <ATen/ops/mse_loss.h>
#include <ATen/ops/randn.h>

#include <algorithm>
#include <iostream>

#include "costep/rpc.h"

namespace {

namespace rpc = costep::rpc;
using at::Tensor;

template <class Work>
void report(const char* name, int calls, Work work) {
  std::vector<double> samples;
  for (int round = 0; round < 6; ++round) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < calls; ++i) {
      work();
    }
    const rpc::Seconds elapsed = std::chrono::steady_clock::now() - start;
    samples.push_back(elapsed.count() / calls);
  }
  std::sort(samples.begin() + 1, samples.end());  // The first warms up.
  std::cout << name << ' ' << samples[3] << '\n';
}

void time_echoes(const rpc::Agent& agent) {
  const Tensor small = at::randn({1});
  const Tensor large = at::randn({16 << 20});
  report("echo", 200, [&] { agent.rpc_sync<Tensor>(1, "echo", small); });
  report("burst", 1, [&] {
    std::vector<rpc::Future<Tensor>> futures;
    futures.reserve(1000);
    for (int i = 0; i < 1000; ++i) {
      futures.push_back(agent.rpc_async<Tensor>(1, "echo", small));
    }
    for (const auto& future : futures) {
      future.wait();
    }
  });
  report("large", 1, [&] { agent.rpc_sync<Tensor>(1, "echo", large); });
}

// Written out, as torch::nn's headers would triple this file's build time.
struct Network {
  Tensor forward(const Tensor& x) const {
    return at::linear(at::linear(x, params[0], params[1]).relu(), params[2],
                      params[3]);
  }
  std::vector<Tensor> parameters(bool) const { return params; }
  void train(bool) {}

  std::vector<Tensor> params;
};

std::shared_ptr<Network> make_network(int64_t width) {
  auto network = std::make_shared<Network>();
  for (int layer = 0; layer < 2; ++layer) {
    network->params.push_back(
        at::randn({width, width}).div(8).requires_grad_());
    network->params.push_back(at::randn({width}).div(8).requires_grad_());
  }
  return network;
}

void time_step(const rpc::Agent& agent) {
  const rpc::RemoteModule network(agent, 1, "network", 64);
  const costep::DistributedOptimizer optimizer(network.remote_parameters(),
                                               costep::Adam{});
  const Tensor x = at::randn({32, 64});
  const Tensor y = at::randn({32, 64});
  report("step", 100, [&] {
    const costep::autograd::Context context(agent);
    const Tensor loss = at::mse_loss(network.forward(x), y);
    costep::autograd::backward(agent, context.id(), {loss});
    optimizer.step(context.id());
  });
}

}  // namespace

int main() try {
  rpc::Functions functions;
  functions.add("echo", [](Tensor tensor) { return tensor; });
  rpc::add_module(functions, "network", make_network);
  rpc::Agent agent("", functions);
  if (agent.worker_info().id == 0) {
    time_echoes(agent);
    time_step(agent);
  }
  agent.shutdown();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
