#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <type_traits>
#include <utility>
#include <vector>

#include "costep/rpc/codec.h"

namespace costep::rpc {
namespace detail {

class Core;

/// A message or an error that arrives later. The first to be set stays.
class Outcome : public std::enable_shared_from_this<Outcome> {
 public:
  using Callback = std::function<void(Outcome&)>;

  /// With a `core`, waits poll its interrupt hook and callbacks run on its
  /// threads. Without, callbacks run on the thread that sets the outcome.
  explicit Outcome(std::shared_ptr<Core> core = {}) : core_(std::move(core)) {}
  Outcome(const Outcome&) = delete;
  Outcome& operator=(const Outcome&) = delete;
  ~Outcome();

  /// Whether an error would be lost with this outcome, which then logs it. To
  /// read the error ends that.
  void set_unread(bool unread) const { unread_ = unread; }

  /// These do nothing if the outcome is already set.
  void succeed(Message message) { set(std::move(message), nullptr); }
  void fail(std::exception_ptr error) { set({}, std::move(error)); }

  bool done() const;

  /// Waits until done, or for `limit` seconds unless that is 0. True if done.
  bool wait(double limit = 0) const;

  /// Waits, then returns the message or throws the error.
  Message& get();

  /// Null while pending.
  std::exception_ptr error() const;

  /// Runs `callback` once done: at once if that is now, and otherwise in this
  /// thread's present autograd context and grad mode. It must not throw.
  void on_done(Callback callback);

 private:
  void set(Message message, std::exception_ptr error);

  std::shared_ptr<Core> core_;
  mutable std::mutex mutex_;
  mutable std::condition_variable finished_;
  bool done_ = false;
  mutable std::atomic<bool> unread_ = false;
  Message message_;
  std::exception_ptr error_;
  std::vector<Callback> callbacks_;
};

/// The result that `message` holds.
template <class T>
T result_of([[maybe_unused]] const Message& message) {
  if constexpr (!std::is_void_v<T>) {
    Unpacker in(message);
    return unpack<T>(in);
  }
}

}  // namespace detail

/// A result that arrives later. Copies share it. A registered function that
/// returns a Future answers when that completes, and holds no thread meanwhile.
/// An error that no copy has thrown is logged when the last is dropped.
template <class T>
class Future {
 public:
  explicit Future(std::shared_ptr<detail::Outcome> outcome)
      : outcome_(std::move(outcome)) {}

  /// Whether wait() would return or throw at once.
  bool done() const { return outcome_->done(); }

  /// Blocks, then returns the result or throws the error.
  T wait() const { return detail::result_of<T>(outcome_->get()); }

  /// The future of `callback(*this)`, which runs when this one is done.
  template <class Callback>
  auto then(Callback callback) const {
    using Result = std::invoke_result_t<Callback, const Future&>;
    auto next = std::make_shared<detail::Outcome>();
    next->set_unread(true);
    outcome_->on_done([next, callback = std::move(callback)](
                          detail::Outcome& outcome) mutable {
      try {
        const Future self(outcome.shared_from_this());
        if constexpr (std::is_void_v<Result>) {
          callback(self);
          next->succeed({});
        } else {
          next->succeed(detail::pack_all(callback(self)));
        }
      } catch (...) {
        next->fail(std::current_exception());
      }
    });
    return Future<Result>(next);
  }

 private:
  std::shared_ptr<detail::Outcome> outcome_;
};

/// The writing end of a Future. Copies share it, and only the first value or
/// exception counts.
template <class T>
class Promise {
 public:
  Future<T> get_future() const { return Future<T>(outcome_); }

  template <std::convertible_to<T> Result>
  void set_value(const Result& value) const {
    outcome_->succeed(detail::pack_all<T>(value));
  }

  void set_value() const
    requires std::is_void_v<T>
  {
    outcome_->succeed({});
  }

  void set_exception(std::exception_ptr error) const {
    outcome_->fail(std::move(error));
  }

 private:
  std::shared_ptr<detail::Outcome> outcome_ =
      std::make_shared<detail::Outcome>();
};

}  // namespace costep::rpc
