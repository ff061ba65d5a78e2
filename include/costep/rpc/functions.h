#pragma once

#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>

#include "costep/detail/rpc/members.h"
#include "costep/detail/rpc/value.h"
#include "costep/optim/any_rule.h"
#include "costep/rpc/future.h"

namespace costep::rpc {

class Agent;
class Functions;

namespace detail {

/// The way back to a caller. Only the first answer counts.
class Responder {
 public:
  virtual ~Responder() = default;

  /// True for a call of remote(), whose result stays here.
  virtual bool keeps_result() const = 0;

  virtual void succeed(std::shared_ptr<Value> result) = 0;

  /// Answers with a packed result; not for one that stays here.
  virtual void send(Message result) = 0;

  virtual void fail(const std::exception_ptr& error) = 0;
};

/// A registered function. If it throws, the call fails.
using Handler =
    std::function<void(Agent&, Unpacker&, const std::shared_ptr<Responder>&)>;

/// The next parameter of a registered function.
template <class T>
decltype(auto) take_argument(Agent& agent, Unpacker& in, int& position) {
  if constexpr (std::same_as<T, Agent>) {
    return (agent);
  } else {
    try {
      ++position;
      return unpack<T>(in);
    } catch (const UsageError& error) {
      refuse("argument ", position, ": ", error.what());
    }
  }
}

/// Answers with what `compute` returns; if that is a Future, once it is done.
template <class Compute>
void answer(const std::shared_ptr<Responder>& responder, Compute compute) {
  using Result = std::remove_cvref_t<decltype(compute())>;
  if constexpr (std::is_void_v<Result>) {
    compute();
    responder->succeed(nothing());
  } else if constexpr (requires(Result r) { []<class T>(Future<T>&) {}(r); }) {
    compute().then([responder](const Result& future) {
      try {
        answer(responder, [&] { return future.wait(); });
      } catch (...) {
        responder->fail(std::current_exception());
      }
    });
  } else {
    responder->succeed(hold<Result>(compute()));
  }
}

template <class Result, class... Parameters>
Handler make_handler(std::function<Result(Parameters...)> function) {
  return [function = std::move(function)](
             Agent& agent, Unpacker& in,
             const std::shared_ptr<Responder>& responder) {
    int position = 0;
    // Braces evaluate from left to right.
    std::tuple<decltype(take_argument<std::remove_cvref_t<Parameters>>(
        agent, in, position))...>
        arguments{take_argument<std::remove_cvref_t<Parameters>>(agent, in,
                                                                 position)...};
    if (!in.at_end()) {
      refuse("too many arguments: the function takes ", position);
    }
    answer(responder, [&] {
      return std::apply(
          [&](auto&... values) {
            return function(std::forward<Parameters>(values)...);
          },
          arguments);
    });
  };
}

/// What Functions holds.
class Registry {
 public:
  static Registry& of(Functions& functions);

  /// Registers a function that unpacks its own arguments.
  void add(std::string name, Handler handler);

  /// Refuses a rule whose options are not all of its `members`.
  void add_rule(const AnyRule& rule, int members);

  /// Throws a UsageError that lists the known names if `name` is not one.
  const Handler& find(std::string_view name) const;

  /// The added or built-in rule called `name`.
  AnyRule find_rule(std::string_view name) const;

 private:
  std::map<std::string, Handler, std::less<>> handlers_;
  std::map<std::string, AnyRule, std::less<>> rules_;
};

}  // namespace detail

/// The functions that a worker serves, by name.
class Functions {
 public:
  /// Registers a function or a lambda whose parameters have the types that
  /// codec.h lists, and optionally `Agent&`, which receives the callee's agent.
  /// The result of a function called through remote() may have any type. Calls
  /// run concurrently.
  template <class Function>
  Functions& add(std::string name, Function function) {
    static_assert(
        requires { std::function(std::move(function)); },
        "a function needs one signature: name each parameter's type");
    registry_.add(std::move(name),
                  detail::make_handler(std::function(std::move(function))));
    return *this;
  }

  /// Lets DistributedOptimizers use a rule of your own on this worker. Only the
  /// rule's type matters: each optimizer brings its options. Only those travel,
  /// so a rule with any other member is refused.
  template <UpdateRule Rule>
  Functions& add_rule(const Rule& rule) {
    static_assert(std::is_aggregate_v<Rule>,
                  "a rule is an aggregate of options");
    registry_.add_rule(rule, detail::count_members<Rule>());
    return *this;
  }

 private:
  friend class detail::Registry;

  detail::Registry registry_;
};

}  // namespace costep::rpc
