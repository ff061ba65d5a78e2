// Times RPC from C++ on two workers, and prints "NAME SECONDS" lines for
// rpc.py.

#include <ATen/ops/randn.h>

#include <algorithm>
#include <iostream>

#include "costep/rpc/agent.h"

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

}  // namespace

int main() try {
  rpc::Functions functions;
  functions.add("echo", [](Tensor tensor) { return tensor; });
  rpc::Agent agent("", functions);
  if (agent.worker_info().id == 0) {
    time_echoes(agent);
  }
  agent.shutdown();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
