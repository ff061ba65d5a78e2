#pragma once

#include "costep/comm/bootstrap/rendezvous.h"
#include "costep/rpc/core/core.h"

namespace costep::rpc::detail {

/// Refuses a rank or a number of workers that is out of range.
void check_place(int rank, int size);

/// Checks the arguments, and connects to the job at `rendezvous`, or if that is
/// empty to the one in the environment.
std::shared_ptr<Core> join_job(
    std::string name, Functions functions, const AgentOptions& options,
    std::optional<costep::detail::Rendezvous> rendezvous, Binding binding = {},
    const std::shared_ptr<Hub>& hub = {});

}  // namespace costep::rpc::detail
