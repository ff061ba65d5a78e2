#pragma once

#include <cstdint>
#include <memory>

namespace costep::rpc::detail {

class Context;

/// What a thread hands on to the calls and callbacks that it starts.
struct Scope {
  uint8_t depth = 0;  ///< The calls that this thread runs inside, modulo 256.
  bool grad_enabled = true;
  std::shared_ptr<Context> context;  ///< The autograd context, if any.

  static Scope current();
  static std::shared_ptr<Context>& context_of_thread();

  /// Makes `scope` this thread's, and returns the previous one.
  static Scope exchange(Scope scope);
};

/// Gives this thread a scope for a while.
class EnterScope {
 public:
  explicit EnterScope(Scope scope)
      : previous_(Scope::exchange(std::move(scope))) {}
  EnterScope(const EnterScope&) = delete;
  EnterScope& operator=(const EnterScope&) = delete;
  ~EnterScope() { Scope::exchange(std::move(previous_)); }

 private:
  Scope previous_;
};

}  // namespace costep::rpc::detail
