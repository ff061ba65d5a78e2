#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>
#include <vector>

#include "costep/rpc/options.h"
#include "costep/rpc/wire/format.h"

namespace costep::detail {
struct Rendezvous;
}

namespace costep::rpc::detail {

/// The device that a tensor is bound for.
struct Place {
  c10::Device device = c10::kCPU;
  bool mapped = false;  ///< The sender has applied its device map.
};

/// What one worker sends to another.
struct Packet {
  wire::Header header;
  std::string body;
  std::vector<at::Tensor> tensors;
  std::vector<wire::Reference> references;
  /// If not empty, why the receiver could not take the tensors.
  std::string fault;
  /// One for each tensor, or none if all stay on the CPU.
  std::vector<Place> places;
};

/// Carries packets between the workers of a job, each to itself too. A packet
/// arrives once unless one end dies. No protocol above relies on their order.
class Transport {
 public:
  /// Hears from the transport's one thread, which it must never block.
  class Listener {
   public:
    virtual ~Listener() = default;

    virtual void on_packet(int peer, Packet packet) = 0;

    /// The last event from `peer`. `cause` completes "worker X ...".
    virtual void on_death(int peer, const std::string& cause) = 0;

    /// Comes about 20 times a second.
    virtual void on_tick() = 0;
  };

  virtual ~Transport() = default;

  /// Starts to deliver.
  virtual void start(Listener& listener) = 0;

  /// Copies the packet and returns without waiting, from any thread. Throws a
  /// UsageError for what cannot travel. A packet for the dead is dropped.
  virtual void send(int peer, const Packet& packet) = 0;

  /// Has `peer` reported dead soon. Only for the listener's thread.
  virtual void expel(int peer, const std::string& cause) = 0;

  /// Says, before close(), that this process is about to end.
  virtual void expect_exit() {}

  /// Stops delivering, and tells the others that this worker has left.
  virtual void close() = 0;
};

/// A worker's connection to its job.
struct Mesh {
  std::vector<WorkerInfo> workers;
  int rank;
  std::unique_ptr<Transport> transport;
};

/// What the agents of one process share so as to talk without the kernel.
class Hub;
std::shared_ptr<Hub> make_hub();

/// Connects to every worker. A `hub` must be shared by all of them, or be null.
Mesh connect(const std::string& name,
             const costep::detail::Rendezvous& rendezvous,
             const AgentOptions& options, const std::shared_ptr<Hub>& hub);

/// Whether this build has ZeroMQ. If not, throws what to install.
bool has_transport();
void require_transport();

}  // namespace costep::rpc::detail
