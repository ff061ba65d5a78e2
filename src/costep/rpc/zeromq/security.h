#pragma once

#include <optional>
#include <string>

#include "costep/rpc/options.h"
#include "costep/rpc/zeromq/socket.h"

namespace costep::rpc::detail {

/// The job's secret, or nothing if the user opted out by name. Otherwise throws
/// a UsageError that says how to set one.
std::optional<std::string> find_secret(const AgentOptions& options);

/// CURVE for a job's TCP connections. Every worker derives the same two key
/// pairs, one to serve and one to connect, from the secret and a public salt
/// that is new for each job. No key, public or private, is ever published.
class Security {
 public:
  Security(const std::shared_ptr<Hub>& hub, const std::string& secret,
           const std::string& salt);

  /// Four bytes that may be published, by which workers find that their secrets
  /// differ. They are no part of either key pair.
  const std::string& fingerprint() const { return fingerprint_; }

  /// Applies to the later binds, or connects, of `socket`.
  void protect_server(Socket& socket) const;
  void protect_client(Socket& socket) const;

  /// Answers ZeroMQ's questions about the clients that wait to be let in.
  /// Without this handler CURVE would accept any client key.
  void admit_clients();

 private:
  struct KeyPair {
    std::string public_key;
    std::string secret_key;
  };

  static KeyPair derive(const std::string& role, const std::string& secret,
                        const std::string& salt);

  KeyPair server_;
  KeyPair client_;
  std::string fingerprint_;
  Socket handler_;
};

}  // namespace costep::rpc::detail
