// Creates Gloo groups from C++.

#include <chrono>
#include <memory>
#include <string>
#include <vector>

// LibTorch exports ProcessGroupGloo, but its usual packages ship none of the
// Gloo headers that it includes. There, the build makes empty files by those
// names, and these declarations are all that the class needs of them.
#ifdef COSTEP_GLOO_STAND_INS
namespace gloo {
class Context {
 public:
  void setTimeout(std::chrono::milliseconds timeout);
};
namespace transport {
class Device;
class UnboundBuffer {
 public:
  virtual ~UnboundBuffer();
};
}  // namespace transport
namespace rendezvous {
class Store {
 public:
  virtual ~Store();
  virtual void set(const std::string&, const std::vector<char>&) = 0;
  virtual std::vector<char> get(const std::string&) = 0;
  virtual void wait(const std::vector<std::string>&) = 0;
  virtual void wait(const std::vector<std::string>&,
                    const std::chrono::milliseconds&) = 0;
};
}  // namespace rendezvous
}  // namespace gloo
#endif

#define USE_C10D_GLOO
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "costep/base/environment.h"
#include "costep/comm/group_state.h"
#include "costep/comm/network/backends.h"
#include "costep/comm/network/c10d_backend.h"
#include "costep/error.h"

namespace costep::detail {

std::unique_ptr<NetworkBackend> connect_gloo(
    const Store& store, int rank, int size, const std::string& address,
    std::chrono::milliseconds timeout) {
  using Gloo = c10d::ProcessGroupGloo;
  const auto group =
      c10::make_intrusive<c10d::ProcessGroup>(store.unwrap(), rank, size);
  try {
    // The ranks are all here, but a short timeout is no reason to fail a
    // connection that is merely slow. Each call brings its own.
    const auto limit = std::clamp<std::chrono::milliseconds>(
        c10d_timeout(timeout), std::chrono::seconds(30),
        std::chrono::minutes(5));
    const auto options = Gloo::Options::create(limit);
    // One device, so that closing one context closes all connections.
    const std::string names = variable("GLOO_SOCKET_IFNAME");
    options->devices = {names.empty() ? Gloo::createDeviceForHostname(address)
                                      : Gloo::createDeviceForInterface(
                                            names.substr(0, names.find(',')))};
    options->threads = 1;
    group->setBackend(
        at::kCPU, c10d::ProcessGroup::GLOO,
        c10::make_intrusive<Gloo>(store.unwrap(), rank, size, options));
    group->setDefaultBackend(c10d::ProcessGroup::GLOO);
  } catch (const std::exception&) {
    throw CommError(c10::str("rank ", rank,
                             " cannot connect through Gloo from ", address,
                             " (GLOO_SOCKET_IFNAME picks another interface): ",
                             first_line_of(std::current_exception())));
  }
  return std::make_unique<C10dBackend>(group, /*own_gloo=*/true);
}

}  // namespace costep::detail
