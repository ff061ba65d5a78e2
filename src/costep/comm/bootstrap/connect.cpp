// How ranks find each other, and which back end they then use.
//
// They meet at a store (meeting.h), and exchange *cards* that give each one's
// settings, process and host. The cards decide the back end:
//
//   all on one host                 shared memory (local/)
//   one rank a host, or gloo_only   Gloo
//   otherwise                       both (network/tiered.cpp)
//
// The first compares the ranks' calls itself. The others are wrapped in
// network/checked.cpp for that.

#include <map>

#include "costep/base/environment.h"
#include "costep/comm/bootstrap/host.h"
#include "costep/comm/bootstrap/meeting.h"
#include "costep/comm/bootstrap/rendezvous.h"
#include "costep/comm/group.h"
#include "costep/comm/group_state.h"
#include "costep/comm/local/join.h"
#include "costep/comm/network/backends.h"
#include "costep/comm/threads/thread_rank.h"

namespace costep {
namespace detail {
namespace {

/// Where the ranks run.
struct Map {
  Hosts hosts;                         // ordered by their first rank
  std::vector<std::string> processes;  // of each rank
  bool one_machine = true;             // whatever the users and labels
};

Map survey(const Store& store, int rank, int size, const GroupOptions& options,
           Deadline& deadline) {
  const std::string settings =
      c10::str("gloo_only ", options.gloo_only, ", check_calls ",
               options.check_calls, ", chunk_bytes ", options.chunk_bytes,
               ", gpu_backend ", options.gpu_backend != nullptr);
  const std::string card = c10::str(settings, "\n", process_identity(), "\n",
                                    host_identity(), "\n", options.host);
  const std::vector<std::string> cards =
      store.exchange("card", rank, size, card, deadline);
  Map map;
  std::map<std::string, std::size_t> numbers;
  for (int peer = 0; peer < size; ++peer) {
    const std::string& text = cards[peer];
    const std::size_t first = text.find('\n');
    const std::size_t second = text.find('\n', first + 1);
    if (text.substr(0, first) != settings) {
      throw CommError(c10::str("the ranks disagree: rank ", rank, " has ",
                               settings, ", but rank ", peer, " has ",
                               text.substr(0, first)));
    }
    map.processes.push_back(text.substr(first + 1, second - first - 1));
    const std::string host = text.substr(second + 1);
    map.one_machine = map.one_machine && shares_loopback(host);
    const std::size_t number =
        numbers.try_emplace(host, numbers.size()).first->second;
    map.hosts.resize(numbers.size());
    map.hosts[number].push_back(peer);
  }
  return map;
}

std::unique_ptr<Backend> make_backend(const Store& store, int rank, int size,
                                      const GroupOptions& options,
                                      Deadline& deadline) {
  const Map map = survey(store, rank, size, options, deadline);
  if (!options.gloo_only && map.hosts.size() == 1) {
    return join_local(store, rank, map.hosts[0], map.processes,
                      options.chunk_bytes, deadline);
  }
  const std::string master = variable("MASTER_ADDR");
  const std::string address =
      map.one_machine ? kLoopback
                      : address_towards(master.empty() ? store.host() : master);
  if (options.gloo_only || std::ssize(map.hosts) == size) {
    auto all = connect_gloo(store.under("all"), rank, size, address,
                            options.timeout, deadline);
    Routes routes{.rank = rank, .far = all.get()};
    for (int peer = 0; peer < size; ++peer) {
      routes.hosts.push_back({peer});
    }
    return make_checked(std::move(all), std::move(routes));
  }
  const int host = host_of(map.hosts, rank);
  TieredParts parts{.local =
                        join_local(store, rank, map.hosts[host], map.processes,
                                   options.chunk_bytes, deadline)};
  parts.all = connect_gloo(store.under("all"), rank, size, address,
                           options.timeout, deadline);
  if (map.hosts[host].front() == rank) {
    parts.leaders = connect_gloo(store.under("leaders"), host,
                                 static_cast<int>(map.hosts.size()), address,
                                 options.timeout, deadline);
  }
  Routes routes{rank, map.hosts, parts.local.get(), parts.leaders.get()};
  return make_checked(make_tiered(std::move(parts), map.hosts, rank),
                      std::move(routes));
}

}  // namespace

GroupOptions resolve(GroupOptions options) {
  if (options.timeout.count() < 0 || options.chunk_bytes < 64 ||
      options.chunk_bytes > (1 << 30)) {
    refuse(
        "a group needs a timeout of 0 or more and chunk_bytes from 64 to 2^30, "
        "but got ",
        options.timeout.count(), " ms and ", options.chunk_bytes);
  }
  options.gloo_only |= is_switched_on("COSTEP_BACKEND", "gloo", "auto");
  options.check_calls |= is_switched_on("COSTEP_DEBUG");
  if (options.host.empty()) {
    options.host = variable("COSTEP_HOST");
  }
  return options;
}

std::shared_ptr<GroupState> GroupState::connect(const Store& store, int rank,
                                                int size, GroupOptions options,
                                                const Interrupt& watch,
                                                const Origin& origin) {
  if (rank < 0 || rank >= size) {
    refuse("a group of size ", size, " has no rank ", rank);
  }
  options = resolve(std::move(options));
  Deadline deadline(options.timeout, watch);
  const auto [own, token] = meet(store.under("costep"), rank, size, deadline);
  auto backend = make_backend(own, rank, size, options, deadline);
  // Rank 0 may serve the store, and must not leave while others still read it.
  Call joining{
      {.op = Op::kSplit}, 0, size, options.timeout, &options.interrupt};
  backend->barrier(joining);
  auto group = std::make_shared<GroupState>(rank, size, std::move(backend), own,
                                            std::move(options), origin, token);
  if (group->options.gpu_backend) {
    connect_gpus(*group);
  }
  return group;
}

Group connect_through(int rank, int size, const ShareText& share,
                      const std::function<bool(bool)>& all_hold,
                      const GroupOptions& options) {
  Deadline deadline(options.timeout, options.interrupt);
  const std::string place = host_identity() + pid_namespace();
  const bool one_host = all_hold(share(place) == place);
  // Rank 0 passes on its error too, since the others are waiting for it.
  std::string address;
  try {
    if (rank == 0) {
      address = "+" + (one_host ? Store::new_file() : Store::new_server());
    }
  } catch (const CommError& error) {
    address = error.what();
  }
  address = share(address);
  if (!address.starts_with('+')) {
    throw CommError(address);
  }
  return Group(GroupState::connect(Store::at(address.substr(1), deadline), rank,
                                   size, options, options.interrupt));
}

}  // namespace detail

Group Group::connect(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                     int size, const GroupOptions& options) {
  return Group(detail::GroupState::connect(detail::Store(store), rank, size,
                                           options, options.interrupt));
}

Group Group::from_env(const GroupOptions& options) {
  if (detail::ThreadRank::is_here()) {
    detail::refuse(
        "from_env: this thread is a rank of spawn(); use the group that it was "
        "given");
  }
  detail::Deadline deadline(options.timeout, options.interrupt);
  const auto [store, rank, size] = detail::rendezvous_from_env(deadline);
  return Group(detail::GroupState::connect(store, rank, size, options,
                                           options.interrupt));
}

}  // namespace costep
