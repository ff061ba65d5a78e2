#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <unordered_map>
#include <vector>

#include "costep/detail/rpc/reference.h"
#include "costep/rpc/transport/transport.h"

namespace costep::rpc::detail {

/// Keeps each owned value alive exactly while some worker refers to it, in
/// whatever order packets arrive.
///
/// Every copy of a reference that is sent away has a number, its *claim*. The
/// owner holds the value once for each claim that it knows, until the holder
/// sends kRelease. A *pin* is a worker's hold on its own copy.
///
/// - The owner records the claim of a copy that it sends, before sending.
/// - Any other sender pins its copy until the receiver's kReceipt. The receiver
///   sends kClaim to the owner, and pins its copy until kConfirm; only then
///   does it send the receipt. So a copy is always covered by a recorded claim,
///   and a release never overtakes its claim.
/// - In a request to the owner, and in remote(), the reply is the receipt.
///
/// A dead worker may have passed copies on whose claims are still travelling.
/// So what is held for it, claims and pins, is dropped only when every survivor
/// has sent kSettled: "I accept nothing more from these dead, and each copy
/// that I had from them is confirmed."
class References {
 public:
  using Pointer = std::shared_ptr<Reference>;

  explicit References(Core& core, size_t world_size);

  /// A new reference that this worker owns.
  Pointer own(std::shared_ptr<Value> value);

  /// A new reference whose value `owner` will make.
  Pointer promise(int owner);

  /// The reference that a request from `creator` is to fill.
  Pointer fulfil(int creator, uint64_t id);

  /// Prepares to send `references`. Those that only need to outlive the reply
  /// go to `until_reply`, if the packet is a request.
  std::vector<wire::Reference> lend(int peer,
                                    const std::vector<Pointer>& references,
                                    std::vector<Pointer>* until_reply);

  /// Undoes `lend` for a packet that was not sent.
  void retract(int peer, const std::vector<wire::Reference>& references);

  /// Takes the references of a packet from `peer`.
  std::vector<Pointer> accept(int peer,
                              const std::vector<wire::Reference>& references);

  /// Waits, for at most the RPC timeout, while the owner has yet to answer a
  /// claim that this worker has sent.
  void await_answer(uint64_t claim);

  void on_packet(int peer, const Packet& packet);
  void on_death(int peer, const std::exception_ptr& error);

  /// Drops every claim and pin, and fails the values that are not yet made.
  void stop(const std::exception_ptr& error);

  /// For a Reference's constructor and destructor.
  void count(const Reference& reference, int change);
  void retire(const Reference& reference);

  int64_t owned() const { return owned_count_; }
  int64_t borrowed() const { return borrowed_count_; }

 private:
  struct Unconfirmed {
    Pointer reference;
    int sender;
  };

  // These need the lock.
  Pointer find_or_expect(uint64_t id);
  void confirm(uint64_t claim);
  void settle();

  // Holds the lock, and lets references die only after releasing it.
  class Guard;

  Core& core_;
  std::atomic<int64_t> owned_count_ = 0;
  std::atomic<int64_t> borrowed_count_ = 0;

  std::mutex mutex_;
  std::condition_variable answered_;
  std::vector<Pointer> dropped_;
  bool stopped_ = false;
  std::unordered_map<uint64_t, std::weak_ptr<Reference>> owned_;
  // By peer and claim: its claims on our values, and our pins for its receipts.
  std::vector<std::unordered_map<uint64_t, Pointer>> held_for_;
  std::unordered_map<uint64_t, Unconfirmed> unconfirmed_;
  std::map<int, std::exception_ptr> dead_;
  size_t announced_ = 0;                // The dead in our last kSettled.
  std::vector<std::set<int>> settled_;  // By peer: the dead in its kSettled.
};

}  // namespace costep::rpc::detail
