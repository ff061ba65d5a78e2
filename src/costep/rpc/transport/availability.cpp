#include "costep/rpc/error.h"
#include "costep/rpc/transport/transport.h"

namespace costep::rpc::detail {

void require_transport() {
  if (!has_transport()) {
    refuse(
        "this build of costep has no RPC, which needs ZeroMQ and libsodium; "
        "run `conda install -c conda-forge zeromq` or `sudo apt install "
        "libzmq3-dev libsodium-dev`, then build costep again");
  }
}

#ifdef COSTEP_HAS_ZEROMQ

bool has_transport() { return true; }

#else

bool has_transport() { return false; }

std::shared_ptr<Hub> make_hub() {
  require_transport();
  return nullptr;
}

Mesh connect(const std::string&, const costep::detail::Rendezvous&,
             const AgentOptions&, const std::shared_ptr<Hub>&) {
  require_transport();
  return {};
}

#endif

}  // namespace costep::rpc::detail
