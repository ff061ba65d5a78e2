#pragma once

#include <chrono>
#include <exception>
#include <functional>
#include <memory>

namespace costep {

namespace detail {
class Completion;
}

/// The future of an asynchronous call. Leave the call's tensors alone until it
/// is done. A default-constructed Work is done.
class Work {
 public:
  Work() = default;
  explicit Work(std::shared_ptr<detail::Completion> completion)
      : completion_(std::move(completion)) {}

  /// Whether the call has ended, well or badly.
  bool done() const;

  /// Waits for the end, and throws the call's error if it had one. After a call
  /// on a GPU, it is the current stream that waits for the rest of its work.
  void wait() const;

  /// The same, but returns false if the call still runs after `limit`.
  bool wait_for(std::chrono::milliseconds limit) const;

  /// Calls `callback` with the error, or null, when the call ends: on the
  /// thread that ends it, or now if it has ended. It must not throw.
  void then(std::function<void(const std::exception_ptr&)> callback) const;

  /// The sender of a finished receive.
  int source() const;

 private:
  std::shared_ptr<detail::Completion> completion_;
};

}  // namespace costep
