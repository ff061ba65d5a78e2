#include "costep/rpc/core/scope.h"

#include <c10/core/GradMode.h>

#include <utility>

namespace costep::rpc::detail {
namespace {

thread_local Scope thread_scope;

}  // namespace

Scope Scope::current() {
  thread_scope.grad_enabled = c10::GradMode::is_enabled();
  return thread_scope;
}

std::shared_ptr<Context>& Scope::context_of_thread() {
  return thread_scope.context;
}

Scope Scope::exchange(Scope scope) {
  thread_scope.grad_enabled = c10::GradMode::is_enabled();
  c10::GradMode::set_enabled(scope.grad_enabled);
  return std::exchange(thread_scope, std::move(scope));
}

}  // namespace costep::rpc::detail
