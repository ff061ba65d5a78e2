#include "costep/rpc/zeromq/links.h"

#include <sys/socket.h>
#include <sys/syscall.h>

#include <algorithm>
#include <map>

#include "costep/base/environment.h"
#include "costep/comm/bootstrap/host.h"
#include "costep/comm/bootstrap/meeting.h"
#include "costep/rpc/error.h"
#include "costep/rpc/transport/transport.h"
#include "costep/rpc/wire/format.h"

namespace costep::rpc::detail {
namespace {

using costep::detail::Descriptor;

/// What a worker publishes in the store. Nothing in it is secret.
struct Card {
  std::string name;
  std::string host;
  std::string local_endpoint;
  std::string block_socket;

  std::string pack() const {
    std::string bytes;
    wire::put(bytes, wire::kVersion);
    for (const auto* field : {&name, &host, &local_endpoint, &block_socket}) {
      wire::put_sized(bytes, *field);
    }
    return bytes;
  }

  static Card unpack(const std::string& bytes, int rank) {
    wire::Reader in(bytes);
    if (const int version = in.get<uint8_t>(); version != wire::kVersion) {
      throw CommError(c10::str("rank ", rank, " speaks version ", version,
                               " of the RPC format and this worker version ",
                               int{wire::kVersion},
                               "; install the same costep everywhere"));
    }
    const auto next = [&] { return std::string(in.get_sized()); };
    return {next(), next(), next(), next()};
  }
};

void check_names_differ(const std::vector<WorkerInfo>& workers) {
  std::map<std::string, int> ranks;
  for (const auto& [name, rank] : workers) {
    if (const auto [first, is_new] = ranks.emplace(name, rank); !is_new) {
      refuse("worker names must be unique, but ranks ", first->second, " and ",
             rank, " are both '", name, "'");
    }
  }
}

// The greeting is the entrance of `fast_path`, if given, and then the rank.
std::unique_ptr<BlockSource> greet_locally(const std::string& name, int rank,
                                           const FastPath* fast_path) {
  Descriptor socket = costep::detail::connect_to(name);
  try {
    if (fast_path != nullptr) {
      costep::detail::send_descriptor(socket, fast_path->entrance());
    }
  } catch (const CommError&) {  // NOLINT(bugprone-empty-catch)
    // Too many descriptors are in flight, so this peer takes the slow way.
  }
  if (::send(socket.get(), &rank, sizeof rank, MSG_NOSIGNAL) < 0) {
    costep::detail::throw_errno("cannot greet a worker on this host");
  }
  return std::make_unique<BlockSource>(std::move(socket));
}

// Invalid on an old kernel, or for a process in another PID namespace.
Descriptor watch_process(const Descriptor& socket) {
  ucred peer{};
  socklen_t length = sizeof peer;
  getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length);
  return Descriptor(static_cast<int>(syscall(SYS_pidfd_open, peer.pid, 0)));
}

std::string bind_tcp(Socket& socket, const std::string& address) {
  const bool is_ipv6 = address.find(':') != std::string::npos;
  socket.set(ZMQ_IPV6, is_ipv6 ? 1 : 0);
  return socket.bind(is_ipv6 ? "tcp://[" + address + "]:*"
                             : "tcp://" + address + ":*");
}

}  // namespace

Links::Links(const std::string& name,
             const costep::detail::Rendezvous& rendezvous,
             const AgentOptions& options,
             const std::shared_ptr<Hub>& shared_hub,
             costep::detail::Deadline& deadline)
    : rank(rendezvous.rank),
      peers(rendezvous.size),
      hub(shared_hub ? shared_hub : make_hub()),
      inbound(hub, ZMQ_DEALER),
      outbound(hub, ZMQ_ROUTER),
      fast_path(rank, rendezvous.size) {
  const int size = rendezvous.size;
  const auto store =
      costep::detail::meet(rendezvous.store.under("rpc"), rank, size, deadline)
          .store;

  inbound.set(ZMQ_MAXMSGSIZE, static_cast<int64_t>(wire::kMaxFrameBytes));
  inbound.set(ZMQ_BACKLOG, SOMAXCONN);
  // An abstract socket has no permissions, so its credentials are checked.
  inbound.set(ZMQ_IPC_FILTER_UID, geteuid());
  const std::string inproc = inbound.bind(random_endpoint("inproc://"));
  const Card own{name,
                 costep::detail::host_identity() + "\n" +
                     costep::detail::variable("COSTEP_HOST"),
                 shared_hub ? inproc : inbound.bind(random_endpoint("ipc://@")),
                 block_listener.name()};
  std::vector<Card> cards;
  for (const auto& bytes :
       store.exchange("card", rank, size, own.pack(), deadline)) {
    const int peer = std::ssize(cards);
    cards.push_back(Card::unpack(bytes, peer));
    workers.push_back({cards.back().name, peer});
  }
  check_names_differ(workers);

  outbound.set(ZMQ_MAXMSGSIZE, int64_t{1024});  // Only handshakes come back.
  outbound.set(ZMQ_ROUTER_MANDATORY, 1);
  outbound.set(ZMQ_RECONNECT_IVL, -1);  // A disconnect is final.
  monitor = outbound.monitor(ZMQ_EVENT_DISCONNECTED | ZMQ_EVENT_CLOSED);
  const auto connect_to = [&](int peer, const std::string& endpoint) {
    peers[peer].endpoint = endpoint;
    outbound.set(ZMQ_CONNECT_ROUTING_ID, route(peer));
    outbound.connect(endpoint);
  };

  // The local links come first, as CURVE applies to whatever follows it.
  std::vector<int> distant;
  for (int peer = 0; peer < size; ++peer) {
    const Card& card = cards[peer];
    if (card.host != own.host) {
      distant.push_back(peer);
      continue;
    }
    // A forged card must not lead to an unprotected network connection.
    if (!card.local_endpoint.starts_with(shared_hub ? "inproc://"
                                                    : "ipc://@")) {
      throw CommError(c10::str("worker '", card.name, "' has the bad address ",
                               card.local_endpoint));
    }
    peers[peer].blocks_out =
        greet_locally(card.block_socket, rank,
                      shared_hub || peer == rank ? nullptr : &fast_path);
    connect_to(peer, peer == rank ? inproc : card.local_endpoint);
  }
  if (distant.empty()) {
    return;
  }
  // Rank 0's random socket name is new for each job, so it serves as salt.
  agree_on_secret(store, options, cards[0].block_socket, deadline);
  const bool one_machine =
      std::ranges::all_of(cards, costep::detail::shares_loopback, &Card::host);
  const std::string address =
      one_machine ? costep::detail::kLoopback
                  : costep::detail::address_towards(store.host());
  const auto endpoints =
      store.exchange("tcp", rank, size, bind_tcp(inbound, address), deadline);
  for (const int peer : distant) {
    if (!one_machine && endpoints[peer].starts_with("tcp://127.")) {
      throw CommError(c10::str(
          "worker '", cards[peer].name,
          "' is on another host, and has no network interface but loopback"));
    }
    outbound.set(ZMQ_IPV6, endpoints[peer].starts_with("tcp://[") ? 1 : 0);
    connect_to(peer, endpoints[peer]);
  }
}

void Links::agree_on_secret(const costep::detail::Store& store,
                            const AgentOptions& options,
                            const std::string& salt,
                            costep::detail::Deadline& deadline) {
  // Each publishes "+" and its fingerprint, "-" if it is insecure, or "!" and
  // its error.
  try {
    if (const auto secret = find_secret(options)) {
      security.emplace(hub, *secret, salt);
      security->protect_server(inbound);
      security->protect_client(outbound);
    }
  } catch (const UsageError& error) {
    store.set(c10::str("secret/", rank), c10::str("!", error.what()), deadline);
    throw;
  }
  const auto all =
      store.exchange("secret", rank, static_cast<int>(peers.size()),
                     security ? "+" + security->fingerprint() : "-", deadline);
  for (const auto& [name, peer] : workers) {
    if (all[peer].starts_with('!')) {
      throw CommError(
          c10::str("worker '", name, "' cannot start: ", all[peer].substr(1)));
    }
    if (all[peer] != all[rank]) {
      const char* theirs = all[peer] == "-" ? "has no secret, but this one has"
                           : security ? "has another secret than this one"
                                      : "has a secret, but this one has none";
      throw CommError(
          c10::str("worker '", name, "' ", theirs,
                   "; give every worker the same COSTEP_RPC_SECRET"));
    }
  }
}

void Links::accept_local_peers() {
  while (Descriptor socket = block_listener.accept()) {
    int peer = -1;
    Descriptor entrance;
    if (recv(socket.get(), &peer, sizeof peer, MSG_PEEK) == 1) {
      entrance = costep::detail::receive_descriptor(socket);
    }
    if (recv(socket.get(), &peer, sizeof peer, 0) == sizeof peer && peer >= 0 &&
        peer < std::ssize(peers)) {
      peers[peer].process = watch_process(socket);
      fast_path.connect(peer, std::move(entrance));
      peers[peer].blocks_in = std::make_unique<BlockSink>(std::move(socket));
    }
  }
}

}  // namespace costep::rpc::detail
