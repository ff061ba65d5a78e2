#include "costep/rpc/future.h"

#include <cstdio>

#include "costep/rpc/autograd/backward.h"
#include "costep/rpc/core/core.h"
#include "costep/rpc/core/scope.h"
#include "costep/rpc/core/wait.h"

namespace costep::rpc::detail {

Outcome::~Outcome() {
  if (error_ && unread_) {
    std::fprintf(stderr,
                 "costep RPC: a call has failed, and its future or reference "
                 "was dropped unread: %s\n",
                 message_of(error_).c_str());
  }
}

bool Outcome::done() const {
  const std::lock_guard lock(mutex_);
  return done_;
}

std::exception_ptr Outcome::error() const {
  const std::lock_guard lock(mutex_);
  if (error_) {
    set_unread(false);
  }
  return error_;
}

bool Outcome::wait(double limit) const {
  if (done() || (core_ && core_->spinner().spin([&] { return done(); }))) {
    return true;
  }
  std::unique_lock lock(mutex_);
  return wait_until(finished_, lock, after(Seconds(limit)),
                    core_ ? &core_->options().interrupt : nullptr,
                    [&] { return done_; });
}

Message& Outcome::get() {
  wait();
  if (error_) {
    set_unread(false);
    std::rethrow_exception(error_);
  }
  return message_;
}

void Outcome::on_done(Callback callback) {
  std::unique_lock lock(mutex_);
  if (done_) {
    lock.unlock();
    callback(*this);
    return;
  }
  callbacks_.emplace_back(
      [scope = Scope::current(),
       callback = std::move(callback)](Outcome& self) mutable {
        const Lane lane{Lane::kCallback, scope.depth++};
        auto run = [scope = std::move(scope), callback = std::move(callback),
                    outcome = self.shared_from_this(), lane] {
          const EnterScope entered(scope);
          // It may go on with the forward pass of a called function.
          std::optional<WeightsLock::Reading> reading;
          if (outcome->core_ && scope.context && lane.depth > 0) {
            reading.emplace(outcome->core_->weights().lock(),
                            *id_of_current_context());
          }
          callback(*outcome);
        };
        if (self.core_) {
          self.core_->pool().post(lane, std::move(run));
        } else {
          run();
        }
      });
}

void Outcome::set(Message message, std::exception_ptr error) {
  std::vector<Callback> callbacks;
  {
    const std::lock_guard lock(mutex_);
    if (std::exchange(done_, true)) {
      return;
    }
    message_ = std::move(message);
    error_ = std::move(error);
    callbacks.swap(callbacks_);
  }
  finished_.notify_all();
  for (Callback& callback : callbacks) {
    callback(*this);
  }
}

}  // namespace costep::rpc::detail
