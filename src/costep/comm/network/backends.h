#pragma once

#include "costep/comm/backend.h"
#include "costep/comm/bootstrap/store.h"
#include "costep/comm/options.h"

namespace costep::detail {

class GroupState;

/// The ranks on each host, in ascending order.
using Hosts = std::vector<std::vector<int>>;

/// The index of the host that has `rank`.
inline int host_of(const Hosts& hosts, int rank) {
  const auto has_rank = [rank](const std::vector<int>& host) {
    return std::ranges::binary_search(host, rank);
  };
  return static_cast<int>(std::ranges::find_if(hosts, has_rank) -
                          hosts.begin());
}

/// The tags above kMaxTag. All from kFirstBodyTag on serve long messages.
inline constexpr int kDataTag = kMaxTag + 1;
inline constexpr int kNoticeTag = kMaxTag + 2;
inline constexpr int kSilentTag = kMaxTag + 3;
inline constexpr int kOperandTag = kMaxTag + 4;
inline constexpr int kResultTag = kMaxTag + 5;
inline constexpr int kFirstBodyTag = kMaxTag + 6;

/// A back end that can exchange notices while one of its collectives runs.
class NetworkBackend : public Backend {
 public:
  /// Starts to send `input` to every other rank, and to receive outputs[r] from
  /// rank r. An output may be longer than what arrives.
  virtual std::shared_ptr<Completion> start_notices(const Call& call,
                                                    Pieces outputs,
                                                    const Piece& input) = 0;

  /// Waits for such an exchange, within the limits of `call`.
  virtual void await(Call& call, Completion& exchange) = 0;
};

/// A back end over a new Gloo group that listens on `address`, unless
/// GLOO_SOCKET_IFNAME names an interface.
std::unique_ptr<NetworkBackend> connect_gloo(const Store& store, int rank,
                                             int size,
                                             const std::string& address,
                                             std::chrono::milliseconds timeout,
                                             Deadline& deadline);

struct TieredParts {
  std::unique_ptr<Backend> local;  ///< this host's ranks
  std::unique_ptr<Backend> all;    ///< every rank, over the network
  std::unique_ptr<NetworkBackend>
      leaders;  ///< each host's first rank; else null
};

/// Shared memory within hosts, and the network between them.
std::unique_ptr<Backend> make_tiered(TieredParts parts, Hosts hosts, int rank);

/// The ways by which a rank hears of the others' calls.
struct Routes {
  int rank;
  Hosts hosts;
  Backend* near =
      nullptr;  ///< the ranks of this host, if there is such a back end
  NetworkBackend* far = nullptr;  ///< each host's first rank, if this is one

  /// For ranks that only the collectives of `backend` reach: as on one host.
  static Routes through(Backend& backend, int rank, int size);
};

/// `inner`, with the ranks' statements compared in each collective.
std::unique_ptr<Backend> make_checked(std::unique_ptr<Backend> inner,
                                      Routes routes);

/// A back end for pieces in GPU memory. With the `store` where its ranks have
/// met, it owns `backend`, and ends it.
std::unique_ptr<Backend> make_gpu_backend(
    const c10::intrusive_ptr<c10d::Backend>& backend,
    std::optional<Store> store);

/// Shuts `backend` down if all its ranks get here soon, and otherwise aborts
/// it.
void end_communicator(c10d::Backend& backend, const Store& store);

/// Whether such a back end has this reduction.
bool gpu_backend_reduces(ReduceOp::Kind kind, c10::ScalarType dtype);

/// Gives `group` the back end that its options ask for.
void connect_gpus(GroupState& group);

}  // namespace costep::detail
