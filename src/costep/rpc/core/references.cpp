#include "costep/rpc/core/references.h"

#include <algorithm>

#include "costep/rpc/core/core.h"
#include "costep/rpc/core/wait.h"

namespace costep::rpc::detail {

using wire::Kind;

class References::Guard {
 public:
  explicit Guard(References& self) : self_(self), lock_(self.mutex_) {}
  ~Guard() { dropped_.swap(self_.dropped_); }

 private:
  References& self_;
  std::vector<Pointer> dropped_;  // Declared first, to outlive the lock.
  std::lock_guard<std::mutex> lock_;
};

References::References(Core& core, size_t world_size)
    : core_(core), held_for_(world_size), settled_(world_size) {}

void References::count(const Reference& reference, int change) {
  (reference.is_owner() ? owned_count_ : borrowed_count_) += change;
}

void References::retire(const Reference& reference) {
  if (reference.is_owner()) {
    const Guard guard(*this);
    // The id may have come back while this destructor waited for the lock.
    const auto found = owned_.find(reference.id_);
    if (found != owned_.end() && found->second.expired()) {
      owned_.erase(found);
    }
  } else {
    core_.signal(reference.owner_, Kind::kRelease, reference.claim_);
  }
  count(reference, -1);
}

References::Pointer References::own(std::shared_ptr<Value> value) {
  Pointer reference = fulfil(core_.rank(), core_.new_id());
  reference->value_ = std::move(value);
  reference->ready_->succeed({});
  return reference;
}

References::Pointer References::promise(int owner) {
  const uint64_t id = core_.new_id();
  if (owner != core_.rank()) {
    return std::make_shared<Reference>(core_.shared_from_this(), owner, id, id);
  }
  const Guard guard(*this);
  return find_or_expect(id);
}

References::Pointer References::fulfil(int creator, uint64_t id) {
  const Guard guard(*this);
  Pointer reference = find_or_expect(id);
  reference->requested_ = true;
  if (creator != core_.rank()) {
    held_for_[creator].emplace(id, reference);
  }
  return reference;
}

// A claim or a use can overtake the request that makes the value.
References::Pointer References::find_or_expect(uint64_t id) {
  std::weak_ptr<Reference>& entry = owned_[id];
  Pointer reference = entry.lock();
  if (!reference) {
    entry = reference = std::make_shared<Reference>(core_.shared_from_this(),
                                                    core_.rank(), id, 0);
    if (const auto creator = dead_.find(maker_of(id)); creator != dead_.end()) {
      reference->ready_->fail(creator->second);
    }
  }
  return reference;
}

std::vector<wire::Reference> References::lend(
    int peer, const std::vector<Pointer>& references,
    std::vector<Pointer>* until_reply) {
  std::vector<wire::Reference> lent;
  if (references.empty()) {
    return lent;
  }
  for (const Pointer& reference : references) {
    if (&reference->core() != &core_) {
      refuse("cannot send a reference that belongs to another agent, or to ",
             "one that has shut down");
    }
  }
  const Guard guard(*this);
  for (const Pointer& reference : references) {
    uint64_t claim = 0;
    if (reference->owner_ == peer && until_reply != nullptr) {
      until_reply->push_back(reference);
    } else if (!stopped_ && !dead_.contains(peer)) {
      claim = core_.new_id();
      held_for_[peer].emplace(claim, reference);
    }
    lent.push_back(
        {static_cast<uint32_t>(reference->owner_), reference->id_, claim});
  }
  return lent;
}

void References::retract(int peer,
                         const std::vector<wire::Reference>& references) {
  for (const wire::Reference& reference : references) {
    on_packet(peer, {{.kind = Kind::kRelease, .id = reference.claim}});
  }
}

std::vector<References::Pointer> References::accept(
    int peer, const std::vector<wire::Reference>& references) {
  std::vector<Pointer> accepted;
  if (references.empty()) {
    return accepted;
  }
  const Guard guard(*this);
  for (const auto& [rank, id, claim] : references) {
    const auto owner = static_cast<int>(rank);
    if (owner == core_.rank()) {
      accepted.push_back(find_or_expect(id));
      if (claim != 0) {
        core_.signal(peer, Kind::kReceipt, claim);
      }
      continue;
    }
    const Pointer& reference =
        accepted.emplace_back(std::make_shared<Reference>(
            core_.shared_from_this(), owner, id, claim));
    if (owner == peer) {
      reference->confirmed_ = true;
    } else if (dead_.contains(owner)) {
      core_.signal(peer, Kind::kReceipt, claim);
    } else {
      unconfirmed_.emplace(claim, Unconfirmed{reference, peer});
      core_.send(owner, {{.kind = Kind::kClaim, .id = claim, .creates = id}});
    }
  }
  return accepted;
}

void References::await_answer(uint64_t claim) {
  std::unique_lock lock(mutex_);
  wait_until(answered_, lock, after(core_.options().rpc_timeout),
             &core_.options().interrupt,
             [&] { return !unconfirmed_.contains(claim); });
}

void References::confirm(uint64_t claim) {
  if (auto entry = unconfirmed_.extract(claim)) {
    auto& [reference, sender] = entry.mapped();
    reference->confirmed_ = !dead_.contains(reference->owner_);
    answered_.notify_all();
    core_.signal(sender, Kind::kReceipt, claim);
    dropped_.push_back(std::move(reference));
  }
}

void References::on_packet(int peer, const Packet& packet) {
  const wire::Header& header = packet.header;
  const Guard guard(*this);
  if (header.kind == Kind::kClaim) {
    held_for_[peer].emplace(header.id, find_or_expect(header.creates));
    core_.signal(peer, Kind::kConfirm, header.id);
  } else if (header.kind == Kind::kConfirm) {
    confirm(header.id);
    settle();
  } else if (header.kind == Kind::kSettled) {
    for (const int rank : result_of<std::vector<int>>({packet.body})) {
      // Survivors must agree on the dead, even if only one has lost touch.
      core_.expel(rank, peer);
      settled_[peer].insert(rank);
    }
    settle();
  } else if (auto entry = held_for_[peer].extract(header.id)) {
    dropped_.push_back(std::move(entry.mapped()));  // A release or a receipt.
  }
}

void References::on_death(int peer, const std::exception_ptr& error) {
  const Guard guard(*this);
  dead_.emplace(peer, error);
  std::vector<uint64_t> orphans;
  for (const auto& [claim, entry] : unconfirmed_) {
    if (entry.reference->owner_ == peer) {
      orphans.push_back(claim);
    }
  }
  for (const uint64_t claim : orphans) {
    confirm(claim);
  }
  for (const auto& [id, entry] : owned_) {
    if (maker_of(id) == peer) {
      const Pointer& reference = dropped_.emplace_back(entry.lock());
      if (reference && !reference->requested_) {
        reference->ready_->fail(error);
      }
    }
  }
  settle();
}

void References::settle() {
  if (dead_.empty()) {
    return;
  }
  std::vector<int> dead;
  dead.reserve(dead_.size());
  for (const auto& [rank, error] : dead_) {
    dead.push_back(rank);
  }
  const auto is_from_dead = [&](const auto& entry) {
    return dead_.contains(entry.second.sender);
  };
  if (announced_ < dead.size() &&
      std::ranges::none_of(unconfirmed_, is_from_dead)) {
    announced_ = dead.size();
    core_.broadcast({{.kind = Kind::kSettled}, pack_all(dead).body});
  }
  for (int rank = 0; rank < std::ssize(settled_); ++rank) {
    if (!dead_.contains(rank) && !std::ranges::includes(settled_[rank], dead)) {
      return;
    }
  }
  for (const int rank : dead) {
    for (auto& [claim, reference] : std::exchange(held_for_[rank], {})) {
      dropped_.push_back(std::move(reference));
    }
  }
}

void References::stop(const std::exception_ptr& error) {
  const Guard guard(*this);
  stopped_ = true;
  for (const auto& [id, entry] : owned_) {
    if (const Pointer& reference = dropped_.emplace_back(entry.lock())) {
      reference->ready_->fail(error);
    }
  }
  for (auto& held : held_for_) {
    for (auto& [claim, reference] : std::exchange(held, {})) {
      dropped_.push_back(std::move(reference));
    }
  }
  for (auto& [claim, entry] : std::exchange(unconfirmed_, {})) {
    dropped_.push_back(std::move(entry.reference));
  }
}

}  // namespace costep::rpc::detail
