#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <set>
#include <unordered_map>

#include "costep/rpc/transport/transport.h"

namespace costep::rpc::detail {

class Context;
class Core;

/// A worker's autograd contexts, by id.
///
/// A request makes its context known to the callee. The table holds a context,
/// and so does each call in it until the answer. When the last holder is gone,
/// the context sends kCloseContext to the workers that it called. So closing
/// spreads from the creator, and never overtakes a request; one that comes
/// later by another way lists the context anew, and is followed by its own.
///
/// A dead worker's contexts are dropped. If a worker that passed a context on
/// dies, its callees ask the creator with kWatchContext to tell them instead.
class Contexts {
 public:
  using Pointer = std::shared_ptr<Context>;

  explicit Contexts(Core& core) : core_(core) {}

  /// A new context of this worker's.
  Pointer open();

  /// Takes a context out of the table.
  void forget(uint64_t id);

  /// Null if the context is not here.
  Pointer find(uint64_t id) const;

  /// Throws a UsageError that names the id if the context is not here.
  Pointer get(uint64_t id) const;

  /// Marks a request or a reply for `peer` as part of `context`, and records
  /// the tensors that carry gradients. Ignores null, and another agent's.
  void on_send(const Pointer& context, int peer, Packet& packet);

  /// Links the tensors of a packet to their originals on `peer`. Returns the
  /// context of a request, if it has one.
  Pointer on_receive(int peer, Packet& packet);

  void on_packet(int peer, const Packet& packet);
  void on_death(int peer);
  void stop();

  /// For a Context's constructor and destructor.
  void count(int change) { live_ += change; }
  int64_t live() const { return live_; }

 private:
  struct Entry {
    Pointer context;
    int caller;  // The worker that made it known here.
  };

  Pointer make(uint64_t id);

  Core& core_;
  std::atomic<int64_t> live_ = 0;
  mutable std::mutex mutex_;
  std::unordered_map<uint64_t, Entry> table_;
  std::set<int> dead_;
};

}  // namespace costep::rpc::detail
