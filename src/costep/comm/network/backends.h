#pragma once

#include "costep/comm/backend.h"
#include "costep/comm/store.h"

namespace costep::detail {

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

/// `inner`, with the ranks' statements compared before each collective.
std::unique_ptr<Backend> make_checked(std::unique_ptr<Backend> inner, int rank,
                                      int size);

}  // namespace costep::detail
