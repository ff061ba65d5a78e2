#pragma once

#include <c10/core/Device.h>

#include <chrono>
#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <utility>
#include <variant>

#include "costep/error.h"

namespace costep::rpc {

/// A time limit. Zero means none.
using Seconds = std::chrono::duration<double>;

/// A worker's name and rank.
struct WorkerInfo {
  std::string name;
  int id = 0;

  bool operator==(const WorkerInfo&) const = default;
};

/// Where a call goes, by name, rank or info, and optionally its own time limit:
/// `"server"`, `1` or `{"server", 5s}`.
struct Destination {
  using Timeout = std::optional<Seconds>;

  // NOLINTBEGIN(google-explicit-constructor): each is a way to write one
  Destination(int rank, Timeout timeout = {})
      : worker(rank), timeout(timeout) {}
  Destination(const char* name, Timeout timeout = {})
      : worker(name), timeout(timeout) {}
  Destination(std::string name, Timeout timeout = {})
      : worker(std::move(name)), timeout(timeout) {}
  Destination(const WorkerInfo& info, Timeout timeout = {})
      : worker(info.id), timeout(timeout) {}
  // NOLINTEND(google-explicit-constructor)

  std::variant<int, std::string> worker;
  Timeout timeout;
};

/// From the devices of one worker to those of another.
using DeviceMap = std::unordered_map<c10::Device, c10::Device>;

/// The settings of an agent.
struct AgentOptions {
  /// How many functions run at once. Each level of nested calls has this many.
  int num_worker_threads = 16;
  /// The time limit of a call that names none.
  Seconds rpc_timeout{60};
  /// How long to wait for the other workers to start.
  Seconds init_timeout{300};
  /// A worker whose process is silent for this long counts as dead. Running
  /// functions and a held GIL do not silence it.
  Seconds heartbeat_timeout{30};
  /// A caller waits while this many bytes of its calls to one worker have not
  /// started.
  size_t max_queued_bytes = size_t{64} << 20;
  /// The job's secret, needed between hosts. By default it is the value of
  /// COSTEP_RPC_SECRET, or the content of the file COSTEP_RPC_SECRET_FILE.
  std::string secret;
  /// Without a secret, lets anyone who reaches the port run code here.
  /// COSTEP_RPC_INSECURE=1 does the same.
  bool insecure = false;
  /// Called now and then by each waiting thread; throw to abandon the wait.
  Interrupt interrupt;
  /// By callee's name, where the tensors of calls arrive; results come back the
  /// same way. A device that no map names stays as it is.
  std::map<std::string, DeviceMap> device_maps;
};

}  // namespace costep::rpc
