#include "costep/detail/parallel/replica.h"

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <unordered_set>

#include "costep/comm/group_state.h"
#include "costep/parallel/agreement.h"
#include "costep/parallel/broadcast.h"
#include "costep/parallel/data_parallel.h"
#include "costep/parallel/ddp/reducer.h"
#include "costep/parallel/sharding/fuse.h"

namespace costep {

NoSync::NoSync(std::shared_ptr<detail::Reducer> reducer)
    : reducer_(std::move(reducer)) {
  reducer_->suspend(1);
}

NoSync::~NoSync() { reducer_->suspend(-1); }

namespace detail {
namespace {

// Events of the Joiner. The first is announced only in a join that throws.
constexpr const char* kForward = "forward()";
constexpr const char* kBuffers = "forward() of a frozen model";

/// The defined tensors, each under the first name that it has.
std::vector<Trainable> distinct(const Replica::TensorsByName& tensors) {
  std::vector<Trainable> found;
  std::unordered_set<const void*> seen;
  for (const auto& [name, tensor] : tensors) {
    if (tensor.defined() && seen.insert(tensor.unsafeGetTensorImpl()).second) {
      found.push_back(trainable_of(name, tensor));
    }
  }
  return found;
}

std::vector<Trainable> parameters_in(const Replica::TensorsByName& params,
                                     const std::vector<at::Tensor>& sparse) {
  std::vector<Trainable> entries = distinct(params);
  for (Trainable& entry : entries) {
    check_param(entry.param, &entry - entries.data());
    const auto is_it = [&](const auto& t) { return t.is_same(entry.param); };
    entry.sparse_dim = std::ranges::any_of(sparse, is_it) ? 1 : 0;
  }
  return entries;
}

/// The dense buffers, each under the first name that it has.
TensorsByName dense_buffers(TensorsByName buffers) {
  std::unordered_set<const void*> seen;
  std::erase_if(buffers, [&](const auto& buffer) {
    const at::Tensor& tensor = buffer.second;
    return !tensor.defined() || tensor.layout() != at::kStrided ||
           !seen.insert(tensor.unsafeGetTensorImpl()).second;
  });
  return buffers;
}

std::optional<std::int64_t> cap_in_bytes(std::optional<double> mebibytes) {
  if (!mebibytes) {
    return std::nullopt;
  }
  if (!(*mebibytes >= 0)) {
    refuse("bucket_cap_mb must not be negative, but is ", *mebibytes);
  }
  return static_cast<std::int64_t>(std::min(*mebibytes, 1e9) * (1 << 20));
}

/// What already takes the gradients of a model that is being wrapped.
struct Predecessors {
  std::vector<std::shared_ptr<Reducer>> wrappers;  ///< which will retire
  std::vector<Fusion> optimizers;                  ///< which will be fused
};

void check_can_retire(const Reducer& old, const Reducer::Model& model) {
  if (old.has_unattended()) {
    refuse(
        "the model is already wrapped, with an optimizer that updates in "
        "backward; remove that optimizer first");
  }
  std::unordered_set<const void*> covered;
  for (const auto* entries : {&model.trainables, &model.frozen}) {
    for (const Trainable& entry : *entries) {
      covered.insert(entry.param.unsafeGetTensorImpl());
    }
  }
  for (const Trainable& entry : old.model().trainables) {
    if (old.model().module != model.module &&
        !covered.contains(entry.param.unsafeGetTensorImpl())) {
      refuse(
          "some of the model's parameters already belong to another "
          "DistributedDataParallel, which also has '",
          entry.name,
          "'; wrap shared parameters once, in a module that holds both models");
    }
  }
}

Predecessors predecessors_of(const Reducer::Model& model) {
  Predecessors found;
  std::unordered_set<const void*> seen;
  for (const Trainable& trainable : model.trainables) {
    const auto listener = listener_of(trainable.param);
    if (!listener || !seen.insert(listener.get()).second) {
      continue;
    }
    if (Reducer* old = listener->reducer()) {
      check_can_retire(*old, model);
      found.wrappers.push_back(old->shared_from_this());
    } else if (const auto applied = applied_to(trainable.param)) {
      found.optimizers.push_back({applied->core, Timing::kUnattended, true,
                                  applied->options.accumulation_steps,
                                  applied->callbacks});
    }
  }
  return found;
}

}  // namespace

Replica::Replica(const Model& model, const Group& group,
                 const DataParallelOptions& options)
    : group_(group), options_(options) {
  const LayoutOptions layout{cap_in_bytes(options.bucket_cap_mb),
                             options.gradient_as_bucket_view};
  std::vector<std::string> lines{
      layout.cap_bytes ? c10::str("buckets of ", *layout.cap_bytes, " bytes")
                       : "buckets of the default sizes",
      c10::str("broadcast_buffers ", options.broadcast_buffers),
      c10::str("check_replicas ", options.check_replicas),
      c10::str("init_sync ", options.init_sync),
      c10::str("static_graph ", options.static_graph),
      c10::str("find_unused_parameters ", options.find_unused_parameters)};
  Reducer::Model sorted{
      .buffers = [live = model.live_buffers] { return dense_buffers(live()); },
      .checks_replicas = options.check_replicas,
      .module = model.module,
      .group = group,
      .translate_error = model.translate_error};
  std::vector<at::Tensor> everything;
  for (Trainable& entry : parameters_in(model.params, model.sparse)) {
    const bool trains = entry.param.requires_grad();
    lines.push_back(c10::str(
        trains ? "the parameter " : "the frozen parameter ", describe(entry)));
    everything.push_back(entry.param);
    (trains ? sorted.trainables : sorted.frozen).push_back(std::move(entry));
  }
  for (const Trainable& entry : distinct(model.buffers)) {
    lines.push_back(c10::str("the buffer '", entry.name, "', ", entry.dtype,
                             entry.param.sizes()));
  }
  const Predecessors predecessors = predecessors_of(sorted);
  require_agreement(group, "DistributedDataParallel: the ranks' models differ",
                    lines);
  if (sorted.trainables.empty()) {
    refuse(
        "DistributedDataParallel: no parameter of the model requires a "
        "gradient");
  }

  const Group channel = group.duplicate();
  state_of(channel).carries_gradients = true;
  if (state_of(channel).direct() != nullptr && !options.static_graph) {
    sorted.other_launches = [own = state_of(channel).meter,
                             others = model.other_launches] {
      return own->root().launches - own->launches + others();
    };
  }
  reducer_ = std::make_shared<Reducer>(channel, std::move(sorted), layout);
  reducer_->set_broadcast_buffers(options.broadcast_buffers);
  for (const Fusion& fusion : predecessors.optimizers) {
    fusion.callbacks.before();
    const std::scoped_lock lock(fusion.core->mutex);
    require_agreement(group,
                      "DistributedDataParallel: the ranks' optimizers differ",
                      check_fusion(fusion, *reducer_));
  }
  for (const auto& old : predecessors.wrappers) {
    old->retire();
  }
  for (const Fusion& fusion : predecessors.optimizers) {
    const std::scoped_lock lock(fusion.core->mutex);
    fusion.core->placement.reset();
  }
  reducer_->watch();
  reducer_->joiner().enrol(
      kBuffers, kBuffers, reducer_, [reducer = &*reducer_] {
        reducer->broadcast_buffers(reducer->joiner().announce(kBuffers).root);
      });
  if (options.init_sync) {
    broadcast_all(reducer_->channel(), everything, 0);
    broadcast_buffers(reducer_->channel(), dense_buffers(model.buffers), 0,
                      /*same_outline=*/true);
  }
  for (const Fusion& fusion : predecessors.optimizers) {
    fuse(reducer_, fusion);
  }
}

void Replica::follow_module(const TensorsByName& params,
                            const std::vector<at::Tensor>& sparse) {
  if (!in_backward()) {  // as when a checkpoint runs forward again
    reducer_->follow_module(parameters_in(params, sparse));
  }
}

void Replica::after_forward() {
  // No pass will reach a frozen model, but its buffers may have changed.
  if (c10::GradMode::is_enabled() && !in_backward() &&
      !reducer_->is_suspended() && reducer_->is_frozen()) {
    reducer_->broadcast_buffers(reducer_->joiner().announce(kBuffers).root);
  }
}

void Replica::before_forward() {
  // Without gradients nothing is sent, so one rank can evaluate alone.
  if (!c10::GradMode::is_enabled()) {
    return;
  }
  reducer_->note_forward();
  if (must_stay_even_ && !reducer_->joiner().announce(kForward).full) {
    refuse("another rank has run out of inputs");
  }
}

void Replica::fuse_optimizer(Optimizer& optimizer, const FuseOptions& options) {
  fuse(reducer_, {optimizer.core(),
                  options.in_backward ? Timing::kInBackward : Timing::kInStep,
                  options.shard_gradients});
}

void Replica::unfuse_optimizer(Optimizer& optimizer) {
  unfuse(*reducer_, *optimizer.core());
}

void Replica::set_broadcast_buffers(bool on) {
  reducer_->set_broadcast_buffers(on);
}

void Replica::register_comm_hook(CommHook hook) {
  if (!hook) {
    refuse("register_comm_hook: the hook is empty");
  }
  if (const Compression compression = compression_of(hook)) {
    reducer_->compress(compression);
  } else {
    reducer_->set_hook(
        make_hooked(std::move(hook), nullptr, options_.find_unused_parameters));
  }
}

void Replica::join(const std::function<void()>& loop,
                   const JoinOptions& options) {
  Joiner& joiner = reducer_->joiner();
  const auto scope = std::make_shared<bool>();  // of the events that follow
  for (const Optimizer* optimizer : options.optimizers) {
    if (optimizer == nullptr) {
      refuse("join: one of the optimizers is null");
    }
    if (const auto& core = optimizer->core(); !joiner.has(core.get())) {
      enrol_steps(joiner, {core}, scope);
    }
  }
  joiner.enrol(kForward, kForward, scope, [&] {
    refuse("rank ", reducer_->channel().rank(), " has run out of inputs");
  });
  const auto leave = c10::make_scope_exit([&] {
    joiner.options = {};
    must_stay_even_ = false;
  });
  joiner.options = {true, options.divide_by_initial_world_size};
  must_stay_even_ = options.throw_on_early_termination;
  loop();
  bool had_last_inputs = true;
  while (follow()) {
    had_last_inputs = false;
  }
  end_join(had_last_inputs);
}

bool Replica::follow() {
  reducer_->check_in_use();
  reducer_->settle();
  return reducer_->joiner().follow();
}

void Replica::end_join(bool had_last_inputs) {
  const Group& channel = reducer_->channel();
  const auto lasted = gather_numbers(channel, had_last_inputs ? 1 : 0);
  const auto root =
      static_cast<int>(std::max_element(lasted.rbegin(), lasted.rend()).base() -
                       1 - lasted.begin());
  std::vector<at::Tensor> tensors;
  const Reducer::Model& model = reducer_->model();
  for (const auto* weights : {&model.trainables, &model.frozen}) {
    for (const Trainable& weight : *weights) {
      tensors.push_back(weight.param);
    }
  }
  broadcast_all(channel, tensors, root);
  reducer_->broadcast_buffers(root);
  reducer_->restart_counting();
  if (!had_last_inputs) {
    reducer_->drop_gradients();
  }
}

}  // namespace detail
}  // namespace costep
