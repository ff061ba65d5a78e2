#include "costep/rpc/functions.h"

#include <algorithm>

#include "costep/rpc/core/builtins.h"

namespace costep::rpc::detail {

Registry& Registry::of(Functions& functions) { return functions.registry_; }

void Registry::add(std::string name, Handler handler) {
  if (handlers_.contains(name)) {
    refuse("a function named '", name, "' is already registered");
  }
  handlers_.emplace(std::move(name), std::move(handler));
}

void Registry::add_rule(const AnyRule& rule, int members) {
  for (const auto& [name, value] : rule.options()) {
    if (const auto* tuple = std::get_if<OptionTuple>(&value)) {
      members -= static_cast<int>(tuple->size());
    } else {
      members -= std::holds_alternative<std::array<double, 2>>(value) ? 2 : 1;
    }
  }
  if (members > 0) {
    refuse("the rule '", rule.name(),
           "' has a member that its options() does not list, so the value that "
           "a DistributedOptimizer gives it would not reach this worker; list "
           "it as a double or a bool, or make it static");
  }
  if (std::ranges::count(AnyRule::names(), rule.name()) > 0 ||
      !rules_.emplace(rule.name(), rule).second) {
    refuse("there already is a rule named '", rule.name(), "'");
  }
}

AnyRule Registry::find_rule(std::string_view name) const {
  if (const auto found = rules_.find(name); found != rules_.end()) {
    return found->second;
  }
  if (std::ranges::count(AnyRule::names(), name) == 0) {
    refuse("this worker has no rule named '", name,
           "'; register it with Functions::add_rule");
  }
  return AnyRule::named(name);
}

const Handler& Registry::find(std::string_view name) const {
  if (const auto found = handlers_.find(name); found != handlers_.end()) {
    return found->second;
  }
  std::string known;
  for (const auto& [other, handler] : handlers_) {
    if (!is_builtin(other) && other != kPython) {
      known += (known.empty() ? "" : ", ") + other;
    }
  }
  refuse(name == kPython
             ? "a C++ worker cannot run a Python callable; pass the "
               "name of a registered function"
             : c10::str("no function is registered as '", name, "'"),
         " (registered: ", known.empty() ? "none" : known, ")");
}

}  // namespace costep::rpc::detail
