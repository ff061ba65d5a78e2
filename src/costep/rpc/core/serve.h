#pragma once

#include "costep/rpc/transport/transport.h"

namespace costep::rpc::detail {

class Core;

/// The callee's side: queues a request from `peer`. Each request gets exactly
/// one answer.
void serve(Core& core, int peer, Packet request);

}  // namespace costep::rpc::detail
