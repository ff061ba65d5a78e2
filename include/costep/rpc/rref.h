#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "costep/detail/rpc/reference.h"

namespace costep::rpc {

class Agent;

namespace detail {

Core& core_of(const Agent& agent);

/// A reference to `value`, owned by this worker.
std::shared_ptr<Reference> own(Core& core, std::shared_ptr<Value> value);

/// Starts a call. The first value of `request` is the function's name.
std::shared_ptr<Outcome> call(Core& core, const Destination& to,
                              Message request);

/// Starts a call whose result stays with the callee.
std::shared_ptr<Reference> call_remote(Core& core, const Destination& to,
                                       Message request);

}  // namespace detail

/// A reference to a T that lives on one worker, its owner. It can be copied and
/// passed to any worker, and the value lives until the last copy is gone.
template <class T>
class RRef {
 public:
  /// Makes `agent`'s worker the owner of `value`.
  RRef(const Agent& agent, T value)
      : RRef(detail::own(detail::core_of(agent),
                         detail::hold<T>(std::move(value)))) {}

  explicit RRef(std::shared_ptr<detail::Reference> reference)
      : reference_(std::move(reference)) {}

  /// The worker that holds the value.
  const WorkerInfo& owner() const { return reference_->owner(); }
  const std::string& owner_name() const { return owner().name; }
  bool is_owner() const { return reference_->is_owner(); }

  /// Whether the owner has told this worker that it knows of this reference.
  bool confirmed_by_owner() const { return reference_->confirmed(); }

  /// The value itself, once it is made. Only the owner may ask. It lives as
  /// long as some reference to it does.
  T& local_value() const { return reference_->local_value().template as<T>(); }

  /// A copy of the value, once it is made. The owner's own copy is shallow.
  T to_here(Destination::Timeout timeout = {}) const {
    if (is_owner()) {
      return reference_->local_value(timeout).template as<T>();
    }
    return Future<T>(reference_->fetch(timeout, /*for_python=*/false)).wait();
  }

  /// These call `function` on the owner, with this reference before `args`.
  template <class Result = void, class... Args>
  Result rpc_sync(std::string_view function, const Args&... args) const {
    return rpc_async<Result>(function, args...).wait();
  }

  template <class Result = void, class... Args>
  Future<Result> rpc_async(std::string_view function,
                           const Args&... args) const {
    return Future<Result>(
        detail::call(reference_->core(), owner(),
                     detail::pack_all(function, *this, args...)));
  }

  template <class Result, class... Args>
  RRef<Result> remote(std::string_view function, const Args&... args) const {
    return RRef<Result>(
        detail::call_remote(reference_->core(), owner(),
                            detail::pack_all(function, *this, args...)));
  }

  /// Whether both refer to the same value.
  bool operator==(const RRef& other) const {
    return reference_->id() == other.reference_->id();
  }

  /// For the library's own use.
  const std::shared_ptr<detail::Reference>& reference() const {
    return reference_;
  }

 private:
  std::shared_ptr<detail::Reference> reference_;
};

template <class T>
struct detail::Codec<RRef<T>> {
  static void pack(Packer& out, const RRef<T>& value) {
    out.reference(value.reference());
  }
  static RRef<T> unpack(Unpacker& in) { return RRef<T>(in.reference()); }
};

}  // namespace costep::rpc
