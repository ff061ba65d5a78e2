#include "costep/detail/rpc/reference.h"

#include "costep/rpc/core/builtins.h"
#include "costep/rpc/core/core.h"

namespace costep::rpc::detail {

Reference::Reference(std::shared_ptr<Core> core, int owner, uint64_t id,
                     uint64_t claim)
    : core_(std::move(core)), owner_(owner), id_(id), claim_(claim) {
  if (owner == core_->rank()) {
    ready_ = std::make_shared<Outcome>(core_);
    confirmed_ = true;
  }
  core_->references().count(*this, +1);
}

Reference::~Reference() {
  core_->dispose(std::move(value_));
  core_->references().retire(*this);
}

const WorkerInfo& Reference::owner() const { return core_->workers()[owner_]; }

bool Reference::confirmed() const {
  if (!confirmed_) {
    core_->references().await_answer(claim_);
  }
  return confirmed_;
}

Value& Reference::local_value(Destination::Timeout timeout) {
  if (!is_owner()) {
    refuse("local_value() is for the owner, '", owner().name,
           "', but this is '", core_->workers()[core_->rank()].name,
           "'; use to_here()");
  }
  if (!ready_->done()) {
    // The call that makes the value may be queued behind this very thread.
    const Pool::StepAside aside(!started_);
    const Seconds limit = core_->calls().limit(timeout);
    if (creation_ && creation_->wait(limit.count())) {
      creation_->get();
    }
    if (!(creation_ ? ready_->done() : ready_->wait(limit.count()))) {
      throw TimeoutError(c10::str("the value of a reference on '", owner().name,
                                  "' was not made within ", limit.count(),
                                  " s: timed out"));
    }
  }
  if (creation_ && ready_->error()) {
    creation_->set_unread(false);  // It gets the same error.
  }
  ready_->get();
  return *value_;
}

std::shared_ptr<Outcome> Reference::fetch(Destination::Timeout timeout,
                                          bool for_python) {
  if (creation_ && creation_->error()) {
    return creation_;
  }
  Message request = pack_all(kFetch);
  Packer out(request);
  out.reference(shared_from_this());
  out.boolean(for_python);
  auto outcome = core_->calls().start({owner_, timeout}, std::move(request));
  // The owner does not know when remote() times out.
  if (creation_ && !creation_->done()) {
    creation_->on_done([outcome](Outcome& creation) {
      if (const auto error = creation.error()) {
        outcome->fail(error);
      }
    });
  }
  return outcome;
}

}  // namespace costep::rpc::detail
