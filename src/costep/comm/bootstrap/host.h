#pragma once

#include <string>
#include <string_view>

namespace costep::detail {

/// Equal for processes that can share memory: those of one user in one network
/// namespace of one running kernel.
std::string host_identity();

/// Whether loopback leads to the processes whose host_identity() starts `text`,
/// whoever their user is.
bool shares_loopback(std::string_view text);

/// Equal for the threads of one process, and for no others.
std::string process_identity();

/// Equal for processes of one host that know each other by the same ids.
std::string pid_namespace();

/// The name of this machine.
std::string host_name();

inline constexpr const char* kLoopback = "127.0.0.1";

/// This host's address as other hosts reach it: that of the route to `master`,
/// or else of the first interface that is up and is not loopback.
std::string address_towards(const std::string& master);

/// Whether a TCP connection to the port succeeds within a moment.
bool accepts_connections(const std::string& host, int port);

}  // namespace costep::detail
