#pragma once

#include <c10/core/GradMode.h>

#include <functional>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

#include "costep/detail/checkpoint/models.h"
#include "costep/detail/parallel/replica.h"

namespace costep {

/// While it lives, passes accumulate their gradients on this rank alone.
class [[nodiscard]] NoSync {
 public:
  NoSync(const NoSync&) = delete;
  NoSync& operator=(const NoSync&) = delete;
  ~NoSync();

 private:
  template <class Module>
  friend class DistributedDataParallel;

  explicit NoSync(std::shared_ptr<detail::Reducer> reducer);

  std::shared_ptr<detail::Reducer> reducer_;
};

/// Keeps the replicas of a model alike. It starts them from rank 0's
/// weights, and averages gradients over the ranks while backward() runs. A
/// parameter that only some ranks use counts as having a zero gradient on the
/// others. The averaging lasts as long as the wrapper, or an optimizer that is
/// fused with it.
///
/// `Module` is a module holder, a shared pointer to a module, a
/// torch::jit::Module, or a std::vector of tensors. The last has no forward():
/// every backward pass that reaches its tensors is averaged.
///
///     DistributedDataParallel ddp(net, world);
///     loss(ddp(x), y).backward();
template <class Module>
class DistributedDataParallel {
  static_assert(
      detail::AnyModel<Module>,
      "DistributedDataParallel takes a module holder, as TORCH_MODULE defines, "
      "a std::shared_ptr to a module, a torch::jit::Module or a std::vector of "
      "tensors");

 public:
  /// Every rank calls this. If their models differ, all are told where.
  [[nodiscard]] DistributedDataParallel(Module module, const Group& group,
                                        const DataParallelOptions& options = {})
      : module_(checked(std::move(module))),
        replica_(
            {identity(), detail::named_parameters_of(module_),
             options.broadcast_buffers ? detail::named_buffers_of(module_)
                                       : detail::NamedList(),
             [inner = module_] { return detail::named_buffers_of(inner); }},
            group, options) {}

  /// Calls the module's forward(). A torch::jit::Module takes its inputs one
  /// by one, or in a std::vector.
  template <class... Inputs>
  decltype(auto) forward(Inputs&&... inputs) {
    if (c10::GradMode::is_enabled()) {
      replica_.follow_module(detail::named_parameters_of(module_));
    }
    replica_.before_forward();
    const auto call = [&]() -> decltype(auto) {
      if constexpr (detail::ScriptModule<Module> &&
                    (!std::is_same_v<std::decay_t<Inputs>,
                                     std::vector<c10::IValue>> &&
                     ...)) {
        return module_.forward({std::forward<Inputs>(inputs)...});
      } else {
        return detail::object_of(module_).forward(
            std::forward<Inputs>(inputs)...);
      }
    };
    const auto finish = [&] {
      if (detail::object_of(module_).is_training()) {
        replica_.after_forward();
      }
    };
    if constexpr (std::is_void_v<decltype(call())>) {
      call();
      finish();
    } else {
      decltype(auto) output = call();
      finish();
      return output;
    }
  }

  /// The same.
  template <class... Inputs>
  decltype(auto) operator()(Inputs&&... inputs) {
    return forward(std::forward<Inputs>(inputs)...);
  }

  /// The wrapped module.
  Module& module() { return module_; }
  const Module& module() const { return module_; }

  /// The group that the wrapper was given.
  const Group& group() const { return replica_.group(); }

  /// As the module's.
  std::vector<at::Tensor> parameters() const {
    return detail::tensors_in(detail::named_parameters_of(module_));
  }
  void train(bool on = true) { detail::object_of(module_).train(on); }
  void eval() { train(false); }

  /// Shares out the optimizer's update, for as long as the optimizer lives:
  /// each rank of a host updates a shard of every parameter, and keeps only
  /// that shard's state. By default the results are those of an ordinary step,
  /// bit for bit. Every rank calls this, and each step().
  void fuse_optimizer(Optimizer& optimizer, const FuseOptions& options = {}) {
    replica_.fuse_optimizer(optimizer, options);
  }

  /// Undoes that, and leaves the whole state on every rank.
  void unfuse_optimizer(Optimizer& optimizer) {
    replica_.unfuse_optimizer(optimizer);
  }

  /// Changes the option `broadcast_buffers`, on every rank.
  void set_broadcast_buffers(bool on) { replica_.set_broadcast_buffers(on); }

  /// Replaces the averaging, once and on every rank. Of all hooks, only
  /// bf16_compress_hook and fp16_compress_hook go with `shard_gradients`.
  void register_comm_hook(CommHook hook) {
    replica_.register_comm_hook(std::move(hook));
  }

  /// Suspends the averaging for the forward and backward passes in its scope:
  /// `const auto guard = ddp.no_sync();`.
  NoSync no_sync() const { return NoSync(replica_.reducer()); }

  /// The same for the passes that `passes` runs.
  void no_sync(const std::function<void()>& passes) const {
    const NoSync guard = no_sync();
    passes();
  }

  /// Runs a training loop that may be shorter on some ranks. Those go on with
  /// zero gradients, and with their shards of the fused optimizers, until all
  /// are done. Then all have the model of a rank that trained to the end.
  void join(const std::function<void()>& loop,
            const JoinOptions& options = {}) {
    replica_.join(loop, options);
  }

 private:
  static Module checked(Module module) {
    if constexpr (detail::NativeModule<Module>) {
      if (!module) {
        detail::refuse("DistributedDataParallel: the module is empty");
      }
    }
    return module;
  }

  const void* identity() const {
    if constexpr (detail::NativeModule<Module>) {
      return &*module_;
    } else if constexpr (detail::ScriptModule<Module>) {
      return module_._ivalue().get();
    } else {
      return module_.empty() ? nullptr : module_[0].unsafeGetTensorImpl();
    }
  }

  Module module_;
  detail::Replica replica_;
};

}  // namespace costep
