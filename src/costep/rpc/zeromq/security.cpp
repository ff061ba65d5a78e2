#include "costep/rpc/zeromq/security.h"

#include <sodium.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <vector>

#include "costep/base/environment.h"
#include "costep/detail/rpc/bytes.h"
#include "costep/rpc/error.h"

namespace costep::rpc::detail {
namespace {

using costep::detail::is_switched_on;
using costep::detail::trimmed;
using costep::detail::variable;

constexpr size_t kShortestSecret = 16;
constexpr const char* kHowToMakeOne =
    "`python3 -c 'import secrets; print(secrets.token_hex())'` makes one";

std::string read_secret(const std::string& path) {
  if (std::error_code ignored; std::filesystem::is_directory(path, ignored)) {
    refuse("COSTEP_RPC_SECRET_FILE is a folder, ", path,
           "; name the file that holds the secret");
  }
  std::ifstream file(path);
  if (!file) {
    refuse("cannot read COSTEP_RPC_SECRET_FILE, ", path, ": ",
           std::strerror(errno));
  }
  return {std::istreambuf_iterator<char>(file), {}};
}

/// Without what editors and shells add around it.
std::string bare(std::string_view secret) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  secret = trimmed(secret);
  if (secret.starts_with(kByteOrderMark)) {
    secret.remove_prefix(kByteOrderMark.size());
  }
  return std::string(trimmed(secret));
}

unsigned char* raw(std::string& bytes) {
  return reinterpret_cast<unsigned char*>(bytes.data());
}

}  // namespace

std::optional<std::string> find_secret(const AgentOptions& options) {
  std::string secret =
      options.secret.empty() ? variable("COSTEP_RPC_SECRET") : options.secret;
  if (secret.empty()) {
    if (const auto path = variable("COSTEP_RPC_SECRET_FILE"); !path.empty()) {
      secret = read_secret(path);
    } else if (options.insecure || is_switched_on("COSTEP_RPC_INSECURE")) {
      return std::nullopt;
    } else {
      refuse(
          "RPC between hosts needs the job's secret. Give every worker the "
          "same one, in COSTEP_RPC_SECRET or in a file that "
          "COSTEP_RPC_SECRET_FILE names; ",
          kHowToMakeOne,
          ". Or set COSTEP_RPC_INSECURE=1, which lets anyone who reaches the "
          "port run code here");
    }
  }
  secret = bare(secret);
  if (secret.size() < kShortestSecret) {
    refuse("the RPC secret must have at least ", kShortestSecret,
           " characters, but has ", secret.size(), "; ", kHowToMakeOne);
  }
  return secret;
}

Security::KeyPair Security::derive(const std::string& role,
                                   const std::string& secret,
                                   const std::string& salt) {
  std::string input;
  for (const std::string& field : {"costep rpc " + role, salt, secret}) {
    wire::put_sized(input, field);
  }
  KeyPair keys{std::string(crypto_scalarmult_BYTES, 0),
               std::string(crypto_scalarmult_SCALARBYTES, 0)};
  if (sodium_init() < 0 ||
      crypto_generichash(raw(keys.secret_key), keys.secret_key.size(),
                         raw(input), input.size(), nullptr, 0) != 0 ||
      crypto_scalarmult_base(raw(keys.public_key), raw(keys.secret_key)) != 0) {
    throw CommError("libsodium cannot derive the RPC keys");
  }
  return keys;
}

Security::Security(const std::shared_ptr<Hub>& hub, const std::string& secret,
                   const std::string& salt)
    : server_(derive("server", secret, salt)),
      client_(derive("client", secret, salt)),
      fingerprint_(derive("fingerprint", secret, salt).public_key.substr(0, 4)),
      handler_(hub, ZMQ_REP) {
  if (zmq_has("curve") == 0) {
    refuse(
        "RPC between hosts needs a ZeroMQ that was built with CURVE, as "
        "conda-forge's and Debian's are");
  }
  handler_.bind("inproc://zeromq.zap.01");
}

void Security::protect_server(Socket& socket) const {
  socket.set(ZMQ_ZAP_DOMAIN, "costep");
  socket.set(ZMQ_CURVE_SERVER, 1);
  socket.set(ZMQ_CURVE_SECRETKEY, server_.secret_key);
}

void Security::protect_client(Socket& socket) const {
  socket.set(ZMQ_CURVE_SERVERKEY, server_.public_key);
  socket.set(ZMQ_CURVE_PUBLICKEY, client_.public_key);
  socket.set(ZMQ_CURVE_SECRETKEY, client_.secret_key);
}

// The ZeroMQ Authentication Protocol. A request is: version, request id,
// domain, address, identity, mechanism and the client's public key.
void Security::admit_clients() {
  for (Frame frame; handler_.receive(frame);) {
    std::vector<std::string> request{std::string(frame.bytes())};
    while (frame.has_more() && handler_.receive(frame)) {
      request.emplace_back(frame.bytes());
    }
    request.resize(7);
    const std::string& key = client_.public_key;
    const bool admitted =
        request[5] == "CURVE" && request[6].size() == key.size() &&
        sodium_memcmp(request[6].data(), key.data(), key.size()) == 0;
    // Version, request id, status, its text, user and metadata.
    for (const std::string& field : std::initializer_list<std::string>{
             "1.0", request[1], admitted ? "200" : "400", "", ""}) {
      handler_.send(field, /*more=*/true);
    }
    handler_.send("");
  }
}

}  // namespace costep::rpc::detail
