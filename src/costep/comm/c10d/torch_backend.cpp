// A Group as a c10d back end.

#include "costep/comm/c10d/torch_backend.h"

#include <c10/util/ScopeExit.h>

#include "costep/comm/c10d/handoff_lock.h"
#include "costep/comm/c10d/torch_work.h"
#include "costep/comm/group_state.h"
#include "costep/comm/network/c10d_versions.h"

namespace costep {
namespace {

using Tensors = std::vector<at::Tensor>;
using TensorLists = std::vector<Tensors>;
using Handle = c10::intrusive_ptr<c10d::Work>;
using c10d::OpType;
using detail::from_c10d;

/// c10d's collectives do not count as writes for autograd, and programs rely on
/// that. An alias with a version counter of its own hides ours.
at::Tensor unversioned(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided ? tensor.variable_data() : tensor;
}

Tensors unversioned(const Tensors& tensors) {
  Tensors aliases;
  aliases.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) {
    aliases.push_back(unversioned(tensor));
  }
  return aliases;
}

/// c10d passes a list with an entry for each device of the process.
template <class T>
T only(const std::vector<T>& list) {
  if (list.size() != 1) {
    detail::refuse("expected one tensor or list for each rank, but got ",
                   list.size());
  }
  return unversioned(list[0]);
}

Tensors only_if_root(const TensorLists& lists) {
  return lists.empty() ? Tensors() : only(lists);
}

class TorchBackend final : public c10d::Backend {
 public:
  TorchBackend(const Group& group, std::shared_ptr<detail::HandoffLock> handoff)
      : c10d::Backend(group.rank(), group.size()),
        group_(group),
        rehearsal_(detail::GroupState::rehearsal(group.rank(), group.size())),
        handoff_(std::move(handoff)) {}

  /// A copy, since shutdown() may drop the group meanwhile.
  Group group() const {
    const std::lock_guard lock(mutex_);
    if (!group_.is_member()) {
      detail::refuse("the process group has been destroyed");
    }
    return group_;
  }

  // NOLINTNEXTLINE(*-const-return-type): c10d's signature
  const std::string getBackendName() const override { return "costep"; }

  c10::intrusive_ptr<Options> getBackendOptions() override {
    return c10::make_intrusive<Options>("costep", group().timeout());
  }
  void setTimeout(std::chrono::milliseconds timeout) override {
    group().set_timeout(timeout);
  }
  void setSequenceNumberForGroup() override {}
  std::uint64_t getSequenceNumberForGroup() override {
    return group().counters().calls;
  }
  void abort() override { group().abort("abort() was called"); }

  /// Peers learn that this rank has left even if Python keeps the object.
  void shutdown() override {
    Group dropped;
    {
      const std::lock_guard lock(mutex_);
      std::swap(dropped, group_);
    }
    if (dropped.is_member()) {
      detail::state_of(dropped).leave();
    }
  }

  Handle broadcast(Tensors& tensors,
                   const c10d::BroadcastOptions& options) override {
    return run(OpType::BROADCAST, options, tensors,
               [x = only(tensors), root = options.rootRank](const Group& g) {
                 g.broadcast(x, root);
               });
  }

  Handle allreduce(Tensors& tensors,
                   const c10d::AllreduceOptions& options) override {
    return run(OpType::ALLREDUCE, options, tensors,
               [x = only(tensors), op = from_c10d(options.reduceOp)](
                   const Group& g) { g.all_reduce(x, op); });
  }

  Handle allreduce_sparse(Tensors& tensors,
                          const c10d::AllreduceOptions& options) override {
    return allreduce(tensors, options);
  }

  Handle allreduce_coalesced(
      Tensors& tensors,
      const c10d::AllreduceCoalescedOptions& options) override {
    return run(OpType::ALLREDUCE_COALESCED, options, tensors,
               [xs = unversioned(tensors), op = from_c10d(options.reduceOp)](
                   const Group& g) { g.all_reduce_coalesced(xs, op); });
  }

  Handle reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return run(OpType::REDUCE, options, tensors,
               [x = only(tensors), root = options.rootRank,
                op = from_c10d(options.reduceOp)](const Group& g) {
                 g.reduce(x, root, op);
               });
  }

  Handle allgather(TensorLists& outputs, Tensors& inputs,
                   const c10d::AllgatherOptions& options) override {
    const Tensors ys = only(outputs);
    return run(OpType::ALLGATHER, options, outputs[0],
               [ys, x = only(inputs)](const Group& g) { g.all_gather(ys, x); });
  }

  Handle _allgather_base(at::Tensor& output, at::Tensor& input,
                         const c10d::AllgatherOptions& options) override {
    return run(OpType::_ALLGATHER_BASE, options, {output},
               [y = unversioned(output), x = unversioned(input)](
                   const Group& g) { g.all_gather_single(y, x); });
  }

  /// outputs[r][i] is input i of rank r.
  Handle allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                             const c10d::AllgatherOptions& options) override {
    TensorLists by_input(inputs.size());
    Tensors results;
    for (const Tensors& of_rank : outputs) {
      if (of_rank.size() != inputs.size()) {
        detail::refuse("all_gather_coalesced: got ", inputs.size(),
                       " inputs but a list of ", of_rank.size(), " outputs");
      }
      for (std::size_t i = 0; i < inputs.size(); ++i) {
        by_input[i].push_back(unversioned(results.emplace_back(of_rank[i])));
      }
    }
    return run(OpType::ALLGATHER_COALESCED, options, results,
               [by_input, xs = unversioned(inputs)](const Group& g) {
                 for (std::size_t i = 0; i < xs.size(); ++i) {
                   g.all_gather(by_input[i], xs[i]);
                 }
               });
  }

  Handle allgather_into_tensor_coalesced(
      Tensors& outputs, Tensors& inputs,
      const c10d::AllgatherOptions& options) override {
    return run(OpType::COALESCED, options, outputs,
               [ys = unversioned(outputs), xs = unversioned(inputs)](
                   const Group& g) { g.all_gather_single_coalesced(ys, xs); });
  }

  Handle gather(TensorLists& outputs, Tensors& inputs,
                const c10d::GatherOptions& options) override {
    const Tensors ys = only_if_root(outputs);
    return run(
        OpType::GATHER, options, ys,
        [ys, x = only(inputs), root = options.rootRank](const Group& g) {
          g.gather(ys, x, root);
        },
        inputs);
  }

#if COSTEP_C10D_HAS_SINGLE
  Handle gather_single(at::Tensor& output, at::Tensor& input,
                       const c10d::GatherOptions& options) override {
    const bool is_root = getRank() == options.rootRank;
    if (is_root && (!output.is_contiguous() ||
                    output.numel() != getSize() * input.numel())) {
      detail::refuse("gather: expected a contiguous output of ", getSize(),
                     " x ", input.numel(), " elements, but got ",
                     output.sizes());
    }
    TensorLists outputs{
        is_root ? unversioned(output).view({getSize(), input.numel()}).unbind()
                : Tensors()};
    Tensors inputs{input};
    return gather(outputs, inputs, options);
  }
#endif

  Handle scatter(Tensors& outputs, TensorLists& inputs,
                 const c10d::ScatterOptions& options) override {
    return run(
        OpType::SCATTER, options, outputs,
        [y = only(outputs), xs = only_if_root(inputs),
         root = options.rootRank](const Group& g) { g.scatter(y, xs, root); });
  }

  Handle reduce_scatter(Tensors& outputs, TensorLists& inputs,
                        const c10d::ReduceScatterOptions& options) override {
    return run(OpType::REDUCE_SCATTER, options, outputs,
               [y = only(outputs), xs = only(inputs),
                op = from_c10d(options.reduceOp)](const Group& g) {
                 g.reduce_scatter(y, xs, op);
               });
  }

  Handle _reduce_scatter_base(
      at::Tensor& output, at::Tensor& input,
      const c10d::ReduceScatterOptions& options) override {
    return run(OpType::_REDUCE_SCATTER_BASE, options, {output},
               [y = unversioned(output), x = unversioned(input),
                op = from_c10d(options.reduceOp)](const Group& g) {
                 g.reduce_scatter_single(y, x, op);
               });
  }

  Handle reduce_scatter_tensor_coalesced(
      Tensors& outputs, Tensors& inputs,
      const c10d::ReduceScatterOptions& options) override {
    return run(OpType::COALESCED, options, outputs,
               [ys = unversioned(outputs), xs = unversioned(inputs),
                op = from_c10d(options.reduceOp)](const Group& g) {
                 g.reduce_scatter_single_coalesced(ys, xs, op);
               });
  }

  Handle alltoall_base(at::Tensor& output, at::Tensor& input,
                       std::vector<std::int64_t>& output_splits,
                       std::vector<std::int64_t>& input_splits,
                       const c10d::AllToAllOptions& options) override {
    return run(
        OpType::ALLTOALL_BASE, options, {output},
        [=, y = unversioned(output), x = unversioned(input)](const Group& g) {
          g.all_to_all_single(y, x, output_splits, input_splits);
        });
  }

  Handle alltoall(Tensors& outputs, Tensors& inputs,
                  const c10d::AllToAllOptions& options) override {
    return run(OpType::ALLTOALL, options, outputs,
               [ys = unversioned(outputs), xs = unversioned(inputs)](
                   const Group& g) { g.all_to_all(ys, xs); });
  }

  Handle barrier(const c10d::BarrierOptions& options) override {
    return run(OpType::BARRIER, options, {},
               [](const Group& g) { g.barrier(); });
  }

  /// Every barrier here names the ranks that are missing.
  void monitoredBarrier(const c10d::BarrierOptions& options,
                        bool /*wait_all_ranks*/) override {
    // Elsewhere zero means no limit. Here, as on Gloo, the time is up at once.
    if (options.timeout.count() == 0 && getSize() > 1) {
      const CommError late(
          "its timeout of 0 ms leaves the other ranks no time to answer; pass "
          "a longer one");
      std::rethrow_exception(detail::state_of(group()).fail(
          "monitored_barrier", std::make_exception_ptr(late)));
    }
    if (const Handle work = barrier(options)) {
      work->wait();
    }
  }

  Handle send(Tensors& tensors, int destination, int tag) override {
    return wrap(OpType::SEND, group().isend(only(tensors), destination, tag),
                tensors);
  }
  Handle recv(Tensors& tensors, int source, int tag) override {
    return wrap(OpType::RECV, group().irecv(only(tensors), source, tag),
                tensors);
  }
  Handle recvAnysource(Tensors& tensors, int tag) override {
    return recv(tensors, Group::kAnySource, tag);
  }

 private:
  Handle wrap(OpType type, Work work, Tensors results) const {
    return c10::make_intrusive<detail::TorchWork>(
        getRank(), type, std::move(work), std::move(results));
  }

  /// A job has read its inputs when it ends, since they pass through the host.
  /// They matter here only to name the device of a call without results.
  template <class Calls>
  Handle run(OpType type, const auto& options, Tensors results, Calls calls,
             at::TensorList inputs = {}) const {
    const Group current = group();
    const auto in_background = [&](auto job) {
      job(rehearsal_);  // once it is queued, a refusal would fail the group
      Work work = current.async(
          std::move(job), results.empty() ? inputs : at::TensorList(results));
      return wrap(type, std::move(work), std::move(results));
    };
    if (options.timeout.count() > 0) {
      return in_background(
          [calls = std::move(calls), limit = options.timeout](const Group& g) {
            const auto restore = c10::make_scope_exit(
                [&g, usual = g.timeout()] { g.set_timeout(usual); });
            g.set_timeout(limit);
            calls(g);
          });
    }
    if (options.asyncOp) {
      return in_background(std::move(calls));
    }
    if (handoff_) {
      handoff_->unlock();
    }
    calls(current);
    if (handoff_) {
      handoff_->lock();
    }
    return nullptr;  // as NCCL does for a blocking call
  }

  mutable std::mutex mutex_;
  Group group_;
  const Group rehearsal_;
  const std::shared_ptr<detail::HandoffLock> handoff_;
};

}  // namespace

c10::intrusive_ptr<c10d::Backend> detail::connect_backend(
    const c10d::DistributedBackendOptions& request, const Interrupt& interrupt,
    const Group* world, std::shared_ptr<HandoffLock> handoff) {
  GroupOptions options{
      .timeout = std::chrono::round<std::chrono::milliseconds>(request.timeout),
      .interrupt = interrupt};
  Interrupt watch = interrupt;
  Origin origin;
  if (world != nullptr) {
    const auto& ranks = request.global_ranks_in_group;
    origin = {&state_of(*world), {ranks.begin(), ranks.end()}};
    watch = origin.parent->watch(origin.members);
    options.interrupt = origin.parent->options.interrupt;
  }
  return c10::make_intrusive<TorchBackend>(
      Group(GroupState::connect(Store(request.store), request.group_rank,
                                request.group_size, options, watch, origin)),
      std::move(handoff));
}

c10::intrusive_ptr<c10d::Backend> detail::backend_over(const Group& group) {
  return c10::make_intrusive<TorchBackend>(group, nullptr);
}

Group detail::group_behind(const c10d::Backend* backend) {
  const auto* ours = dynamic_cast<const TorchBackend*>(backend);
  return ours != nullptr ? ours->group() : Group();
}

ReduceOp detail::from_c10d(const c10d::ReduceOp& op) {
  static_assert(ReduceOp::kBxor == +c10d::ReduceOp::BXOR,
                "the two list their kinds in one order");
  if (op.op_ <= c10d::ReduceOp::BXOR) {
    return static_cast<ReduceOp::Kind>(op.op_);
  }
  const auto* premul =
      static_cast<const c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
  if (op.op_ != c10d::ReduceOp::PREMUL_SUM || premul == nullptr) {
    detail::refuse("the reduce operation is unknown, or lacks its factor");
  }
  return ReduceOp::premul_sum(premul->tensor_factor.defined()
                                  ? premul->tensor_factor.item<double>()
                                  : premul->double_factor);
}

}  // namespace costep
