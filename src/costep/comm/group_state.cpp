#include "costep/comm/group_state.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>

#include <numeric>

#include "costep/comm/network/backends.h"
#include "costep/comm/profiler_range.h"
#include "costep/error.h"

namespace costep::detail {
namespace {

Lineage lineage_of(int size, const std::optional<Store>& store,
                   const Origin& origin, const std::string& token) {
  if (origin.parent == nullptr) {
    std::vector<int> ranks(size);
    std::iota(ranks.begin(), ranks.end(), 0);
    return {store, std::move(ranks)};
  }
  const Lineage& above = origin.parent->lineage;
  Lineage own{
      .store = above.store, .id = c10::get_hash(token), .family = above.family};
  for (const int member : origin.members) {
    own.ranks.push_back(above.ranks.at(member));
  }
  return own;
}

}  // namespace

std::string first_line_of(const std::exception_ptr& error) {
  const std::string message = message_of(error);
  return message.substr(0, message.find('\n'));
}

GroupState::GroupState(int rank, int size, std::unique_ptr<Backend> backend,
                       std::optional<Store> store, GroupOptions options,
                       const Origin& origin, const std::string& token)
    : rank(rank),
      size(size),
      options(std::move(options)),
      store(std::move(store)),
      backend(std::move(backend)),
      timeout(this->options.timeout),
      lineage(lineage_of(size, this->store, origin, token)),
      meter(std::make_shared<Meter>(
          origin.parent != nullptr ? origin.parent->meter : nullptr,
          lineage.id)) {
  const std::scoped_lock lock(lineage.family->mutex);
  lineage.family->groups.insert(this);
}

GroupState::~GroupState() {
  sequencer->stop();
  const std::scoped_lock lock(lineage.family->mutex);
  lineage.family->groups.erase(this);
}

std::shared_ptr<GroupState> GroupState::rehearsal(int rank, int size) {
  return std::make_shared<GroupState>(rank, size, nullptr, std::nullopt,
                                      GroupOptions());
}

void GroupState::in_turn(c10::function_ref<void()> body) {
  if (sequencer->held_here()) {
    body();
    return;
  }
  const Meter::Hold hold(meter.get(), &collectives, /*binds=*/true);
  // The calls ahead have deadlines. After an interrupt they end at once.
  std::exception_ptr interrupted;
  sequencer->take([&] {
    try {
      if (options.interrupt && !interrupted) {
        options.interrupt();
      }
    } catch (...) {
      interrupted = fail("a wait for earlier calls", std::current_exception());
    }
  });
  const auto release = c10::make_scope_exit([&] { sequencer->give_back(); });
  if (interrupted) {
    std::rethrow_exception(interrupted);
  }
  body();
}

void GroupState::run(const Signature& signature, std::int64_t call_bytes,
                     c10::function_ref<void(Backend&, Call&)> body,
                     c10::Device device) {
  if (is_rehearsal()) {
    return;
  }
  const ProfilerRange range(signature.op);
  in_turn([&] {
    check(signature.op);
    Call call{signature, static_cast<std::uint64_t>(++collectives), size,
              timeout};
    SlowWait slow(
        *this,
        [this, &call] {
          return call.describe() + (lineage.id == 0 ? "" : " of a subgroup");
        },
        collectives);
    const Interrupt watch = [this, &slow] {
      slow.tick();
      if (options.interrupt) {
        options.interrupt();
      }
    };
    call.interrupt = &watch;
    call.slow = &slow;
    call.signature.layout ^= shape_digest_;
    call.device = device;
    try {
      body(signature.direct ? *direct()->backend : *backend, call);
    } catch (...) {
      std::rethrow_exception(fail(call.describe(), std::current_exception()));
    }
    meter->count(call_bytes, call.waited, signature.direct);
    last_op_.store(signature.op, std::memory_order_relaxed);
    finished_.store(collectives, std::memory_order_relaxed);
  });
}

void GroupState::attach(std::unique_ptr<Backend> gpu_backend,
                        GpuBackend for_subgroups) {
  if (options.check_calls) {
    gpu_backend = make_checked(std::move(gpu_backend),
                               Routes::through(*backend, rank, size));
  }
  const std::lock_guard lock(mutex_);
  if (!own_direct_) {
    own_direct_ = std::make_unique<Direct>(std::move(gpu_backend),
                                           std::move(for_subgroups));
    direct_.store(own_direct_.get(), std::memory_order_release);
  }
}

void GroupState::fail(const std::string& reason) {
  {
    const std::lock_guard lock(mutex_);
    if (!failed_) {
      reason_ = reason;
      failed_ = true;
    }
  }
  meter->count_failure();
  backend->abort(reason_);
  if (direct() != nullptr) {
    direct()->backend->abort(reason_);
  }
}

std::exception_ptr GroupState::fail(const std::string& what,
                                    const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const CommError& failure) {
    // After an abort, the back end's own error is only a symptom.
    fail(failure.what());
    return std::make_exception_ptr(
        CommError(c10::str(what, " failed on rank ", rank, ": ", reason_)));
  } catch (...) {
    fail(c10::str("rank ", rank, " broke off ", what, ": ",
                  first_line_of(error)));
    return error;
  }
}

void GroupState::leave() {
  in_turn([&] {
    left_ = true;
    backend->leave();
  });
}

void GroupState::with_shape(c10::IntArrayRef shape,
                            c10::function_ref<void()> body) {
  in_turn([&] {
    const auto restore = c10::make_scope_exit(
        [this, outer = shape_digest_] { shape_digest_ = outer; });
    shape_digest_ = c10::get_hash(shape);
    body();
  });
}

Interrupt GroupState::watch(std::vector<int> ranks) const {
  return [this, ranks = std::move(ranks)] {
    backend->check_alive(ranks);
    if (options.interrupt) {
      options.interrupt();
    }
  };
}

void GroupState::check(Op op) {
  if (left_) {
    refuse(name_of(op), ": the process group has been destroyed");
  }
  if (failed_) {
    throw CommError(c10::str(name_of(op), " on rank ", rank,
                             ": the group has failed earlier: ", reason_));
  }
}

std::string GroupState::describe_last_call() const {
  return finished_ == 0
             ? "has made no call in this group yet"
             : c10::str("last took part in ", name_of(last_op_.load()),
                        " (call ", finished_.load(), ")");
}

}  // namespace costep::detail
