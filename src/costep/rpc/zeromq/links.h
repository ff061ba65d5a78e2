#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "costep/comm/bootstrap/rendezvous.h"
#include "costep/comm/local/socket.h"
#include "costep/rpc/transport/blocks.h"
#include "costep/rpc/transport/fast_path.h"
#include "costep/rpc/zeromq/security.h"
#include "costep/rpc/zeromq/socket.h"

namespace costep::rpc::detail {

/// A worker's sockets. One receives from everyone. Another connects to everyone
/// and only sends, so a sender needs a lock but no hand-over to another thread.
/// Threads meet over inproc, a host's processes over ipc, and hosts over tcp.
struct Links {
  struct Peer {
    std::string endpoint;
    /// Both are null for a peer on another host.
    std::unique_ptr<BlockSource> blocks_out;
    std::unique_ptr<BlockSink> blocks_in;
    /// Readable once the process of a peer on this host has ended. Its sockets
    /// do not tell, while a child that it forked keeps them open.
    costep::detail::Descriptor process;
  };

  /// Trades addresses through the store, and starts to connect to everyone.
  Links(const std::string& name, const costep::detail::Rendezvous& rendezvous,
        const AgentOptions& options, const std::shared_ptr<Hub>& shared_hub,
        costep::detail::Deadline& deadline);

  /// Fills in `blocks_in` and connects `fast_path`, once every peer has been
  /// heard from.
  void accept_local_peers();

  /// What addresses `peer` on the outbound socket.
  static std::string route(int peer) { return std::to_string(peer); }

  int rank;
  std::vector<WorkerInfo> workers;
  std::vector<Peer> peers;
  std::shared_ptr<Hub> hub;
  std::optional<Security> security;
  Socket inbound;
  /// Reports each outbound connection that fails or closes. It outlives the
  /// socket that it watches, whose reports would otherwise block ZeroMQ.
  std::optional<Socket> monitor;
  Socket outbound;
  costep::detail::Listener block_listener;
  FastPath fast_path;

 private:
  /// Sets up `security`. Every worker throws unless all have the same secret.
  void agree_on_secret(const costep::detail::Store& store,
                       const AgentOptions& options, const std::string& salt,
                       costep::detail::Deadline& deadline);
};

}  // namespace costep::rpc::detail
