#pragma once

#include "costep/comm/backend.h"
#include "costep/comm/bootstrap/store.h"
#include "costep/comm/options.h"

namespace costep::detail {

class GroupState;

/// The ranks on each host, in ascending order.
using Hosts = std::vector<std::vector<int>>;

/// A back end over a new Gloo group that listens on `address`, unless
/// GLOO_SOCKET_IFNAME names an interface.
std::unique_ptr<Backend> connect_gloo(const Store& store, int rank, int size,
                                      const std::string& address,
                                      std::chrono::milliseconds timeout);

struct TieredParts {
  std::unique_ptr<Backend> local;    ///< this host's ranks
  std::unique_ptr<Backend> all;      ///< every rank, over the network
  std::unique_ptr<Backend> leaders;  ///< each host's first rank; else null
};

/// Shared memory within hosts, and the network between them.
std::unique_ptr<Backend> make_tiered(TieredParts parts, Hosts hosts, int rank);

/// `inner`, with the ranks' statements compared before each collective: through
/// `host` if that is given, and otherwise through `inner` itself.
std::unique_ptr<Backend> make_checked(std::unique_ptr<Backend> inner, int rank,
                                      int size, Backend* host = nullptr);

/// A back end for pieces in GPU memory. `owned` lets its abort() end `backend`.
std::unique_ptr<Backend> make_gpu_backend(
    const c10::intrusive_ptr<c10d::Backend>& backend, bool owned);

/// Whether such a back end has this reduction.
bool gpu_backend_reduces(ReduceOp::Kind kind, c10::ScalarType dtype);

/// Gives `group` the back end that its options ask for.
void connect_gpus(GroupState& group);

}  // namespace costep::detail
