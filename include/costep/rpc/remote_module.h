#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "costep/detail/rpc/checkpoint.h"
#include "costep/rpc/agent.h"

namespace costep::rpc {
namespace detail {

template <class Module, class Result, class... Inputs>
void add_module_methods(Functions& functions, const std::string& name,
                        Result (*)(Inputs...)) {
  using Self = RRef<Module>;
  functions.add(name + ".forward",
                [](const Self& self, Inputs... inputs) -> Result {
                  static_assert(
                      requires { self.local_value()->forward(inputs...); },
                      "give the signature of forward, as in "
                      "add_module<Tensor(Tensor, Tensor)>");
                  return self.local_value()->forward(inputs...);
                });
  functions.add(name + ".train", [](const Self& self, bool on) {
    self.local_value()->train(on);
  });
  functions.add(name + ".parameters",
                [](Agent& agent, const Self& self, bool recurse) {
                  std::vector<RRef<at::Tensor>> references;
                  for (auto& param : self.local_value()->parameters(recurse)) {
                    references.emplace_back(agent, std::move(param));
                  }
                  return references;
                });
  add_checkpoint_methods<Module>(functions, name);
}

}  // namespace detail

/// Lets a RemoteModule of that `name` be made on this worker. `make` takes the
/// constructor's arguments and returns a module holder, such as a Sequential,
/// or a pointer to a module. `Forward` is the signature of its `forward`.
template <class Forward = at::Tensor(const at::Tensor&), class Make>
void add_module(Functions& functions, const std::string& name, Make make) {
  using Module = typename decltype(std::function(make))::result_type;
  functions.add(name, std::move(make));
  detail::add_module_methods<Module>(functions, name,
                                     static_cast<Forward*>(nullptr));
}

/// A module on another worker. It can be copied, and passed in calls.
///
///     rpc::add_module(functions, "linear", [](int64_t in, int64_t out) {
///       return torch::nn::Linear(in, out);
///     });
///     ...
///     rpc::RemoteModule layer(agent, "server", "linear", 64, 10);
///     DistributedOptimizer optimizer(layer.remote_parameters(), SGD{});
///     at::Tensor y = layer.forward(x);
class RemoteModule {
 public:
  /// Makes the module that `worker` has added as `name`, and waits for that.
  template <class... Args>
  RemoteModule(const Agent& agent, const Destination& worker, std::string name,
               const Args&... args)
      : name_(std::move(name)),
        module_(detail::call_remote(detail::core_of(agent), worker,
                                    detail::pack_all(name_, args...))) {
    module_->wait_until_made();
  }

  /// The worker that has the module.
  const WorkerInfo& owner() const { return module_->owner(); }

  /// Calls the module's `forward`: the first two wait for the result.
  template <class... Inputs>
  at::Tensor operator()(const Inputs&... inputs) const {
    return forward(inputs...);
  }

  template <class Result = at::Tensor, class... Inputs>
  Result forward(const Inputs&... inputs) const {
    return forward_async<Result>(inputs...).wait();
  }

  template <class Result = at::Tensor, class... Inputs>
  Future<Result> forward_async(const Inputs&... inputs) const {
    return call<Result>(".forward", inputs...);
  }

  /// References to the parameters, for a DistributedOptimizer.
  std::vector<RRef<at::Tensor>> remote_parameters(bool recurse = true) const {
    return call<std::vector<RRef<at::Tensor>>>(".parameters", recurse).wait();
  }

  /// Sets the mode of the module.
  void train(bool on = true) const { call<void>(".train", on).wait(); }
  void eval() const { train(false); }

  /// A reference to the module, whose type is what `make` returns.
  template <class Module>
  RRef<Module> get_module_rref() const {
    return RRef<Module>(module_);
  }

  /// For checkpoint::Entry.
  friend checkpoint::detail::PartPtr checkpoint_part(const RemoteModule& self) {
    return detail::owned_part(self.module_, self.name_);
  }

 private:
  friend struct detail::Codec<RemoteModule>;

  RemoteModule(std::string name, std::shared_ptr<detail::Reference> module)
      : name_(std::move(name)), module_(std::move(module)) {}

  // The type of a reference does not travel, so any will do.
  template <class Result, class... Args>
  Future<Result> call(const char* method, const Args&... args) const {
    return get_module_rref<int>().rpc_async<Result>(name_ + method, args...);
  }

  std::string name_;
  std::shared_ptr<detail::Reference> module_;
};

template <>
struct detail::Codec<RemoteModule> {
  using Fields = std::pair<std::string, RRef<int>>;

  static void pack(Packer& out, const RemoteModule& module) {
    detail::pack(out, Fields(module.name_, module.module_));
  }
  static RemoteModule unpack(Unpacker& in) {
    auto [name, module] = detail::unpack<Fields>(in);
    return {std::move(name), module.reference()};
  }
};

}  // namespace costep::rpc
