#pragma once

#include <string>

namespace costep::detail {

/// Equal for processes that can share memory: those of one user in one network
/// namespace of one running kernel.
std::string host_identity();

/// Equal for the threads of one process, and for no others.
std::string process_identity();

/// This host's address as other hosts reach it: that of the route to `master`,
/// or else of the first interface that is up and is not loopback.
std::string address_towards(const std::string& master);

/// Whether a TCP connection to the port succeeds within a moment.
bool accepts_connections(const std::string& host, int port);

}  // namespace costep::detail
