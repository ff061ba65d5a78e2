#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "costep/detail/rpc/value.h"
#include "costep/rpc/future.h"
#include "costep/rpc/options.h"

namespace costep::rpc::detail {

/// What an RRef is in both languages. On the owner there is one Reference for
/// each id, and it holds the value. Elsewhere each is a claim on that one.
/// core/references.h has the protocol.
class Reference : public std::enable_shared_from_this<Reference> {
 public:
  Reference(std::shared_ptr<Core> core, int owner, uint64_t id, uint64_t claim);
  Reference(const Reference&) = delete;
  Reference& operator=(const Reference&) = delete;
  ~Reference();

  Core& core() const { return *core_; }
  uint64_t id() const { return id_; }
  const WorkerInfo& owner() const;
  bool is_owner() const { return ready_ != nullptr; }

  /// Waits for the owner's answer if a claim of this copy is on its way.
  bool confirmed() const;

  /// On the owner: waits for the value, and throws if making it failed.
  Value& local_value(Destination::Timeout timeout = {});

  /// After this worker's remote(): waits for its answer, and throws its error.
  void wait_until_made() const { creation_->get(); }

  /// Asks the owner for a copy of the value.
  std::shared_ptr<Outcome> fetch(Destination::Timeout timeout, bool for_python);

  /// On the owner: done when the value exists, or making it has failed.
  Outcome& ready() const { return *ready_; }

 private:
  friend class References;
  friend class Calls;
  friend class Reply;

  std::shared_ptr<Core> core_;
  int owner_;
  uint64_t id_;
  uint64_t claim_;
  std::atomic<bool> confirmed_ = false;
  // The call of remote(), on the worker that made it.
  std::shared_ptr<Outcome> creation_;

  std::shared_ptr<Outcome> ready_;
  std::shared_ptr<Value> value_;  // Written once, before ready_ is set.
  bool requested_ = false;        // The call that makes the value has arrived.
  std::atomic<bool> started_ = false;
};

}  // namespace costep::rpc::detail
