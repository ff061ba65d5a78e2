#pragma once

// A c10d back end that keeps NCCL's rules. It takes dense tensors on a GPU
// and only NCCL's reductions, works on a stream of its own, and its wait()
// makes the current stream wait. The numbers travel through a group on the
// host, so ranks that launch calls in different orders wait until it times out.
//
// As NCCL does, it rounds each term and each partial result to the tensor's
// type, averages by multiplying with a rounded 1/N, lets a number win over a
// NaN, and in shutdown() waits for its peers'.

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "costep/base/streams.h"
#include "costep/comm/c10d/torch_backend.h"
#include "tests/gpu/sim/operators.h"

namespace costep::sim {

class Nccl final : public c10d::Backend {
  using Tensors = std::vector<at::Tensor>;
  using Handle = c10::intrusive_ptr<c10d::Work>;

 public:
  /// The calling thread's collectives, such as "allreduce avg".
  static inline thread_local std::vector<std::string> calls;
  static inline thread_local int shutdowns = 0;
  static inline thread_local int aborts = 0;

  Nccl(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size)
      : c10d::Backend(rank, size),
        host_(Group::connect(store, rank, size,
                             {.timeout = std::chrono::seconds(30)})) {}

  // NOLINTNEXTLINE(*-const-return-type): c10d's signature
  const std::string getBackendName() const override { return "nccl"; }
  c10::intrusive_ptr<Options> getBackendOptions() override {
    return c10::make_intrusive<Options>("nccl", std::chrono::minutes(1));
  }
  void shutdown() override {
    host_.barrier();
    ++shutdowns;
  }
  void abort() override {
    host_.abort("NCCL was aborted");
    ++aborts;
  }
  void setSequenceNumberForGroup() override {}
  std::uint64_t getSequenceNumberForGroup() override { return launches_; }

  Handle broadcast(Tensors& xs, const c10d::BroadcastOptions& how) override {
    return run("broadcast", xs[0], xs[0], [&](const auto& to, const auto&) {
      host_.broadcast(to, static_cast<int>(how.rootRank));
    });
  }

  Handle allreduce(Tensors& xs, const c10d::AllreduceOptions& how) override {
    const ReduceOp op = checked(how.reduceOp, xs[0]);
    return run(named("allreduce", op), xs[0], xs[0],
               [&](const auto& to, const auto&) { to.copy_(reduced(to, op)); });
  }

  Handle reduce(Tensors& xs, const c10d::ReduceOptions& how) override {
    const ReduceOp op = checked(how.reduceOp, xs[0]);
    return run(named("reduce", op), xs[0], xs[0],
               [&](const auto& to, const auto&) {
                 const at::Tensor result = reduced(to, op);
                 to.copy_(how.rootRank == rank_ ? result : to);
               });
  }

  /// For PyTorch's own code.
  Handle allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                   const c10d::AllgatherOptions& how) override {
    at::Tensor all = inputs[0].new_empty({size_, inputs[0].numel()});
    _allgather_base(all, inputs[0], how)->wait();
    for (int rank = 0; rank < size_; ++rank) {
      outputs[0][rank].copy_(all[rank].view_as(inputs[0]));
    }
    return c10::make_intrusive<Enqueued>(all);
  }

  Handle _allgather_base(at::Tensor& output, at::Tensor& input,
                         const c10d::AllgatherOptions& /*how*/) override {
    check_in_place(output, input);
    return run("allgather", output, input,
               [&](const auto& to, const auto& from) {
                 host_.all_gather_single(to, from);
               });
  }

  Handle _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                              const c10d::ReduceScatterOptions& how) override {
    const ReduceOp op = checked(how.reduceOp, input);
    check_in_place(input, output);
    return run(
        named("reduce_scatter", op), output, input,
        [&](const auto& to, const auto& from) {
          to.copy_(reduced(from, op).view({size_, -1})[rank_].view_as(to));
        });
  }

  Handle alltoall_base(at::Tensor& output, at::Tensor& input,
                       std::vector<std::int64_t>& output_splits,
                       std::vector<std::int64_t>& input_splits,
                       const c10d::AllToAllOptions& /*how*/) override {
    return run("alltoall", output, input,
               [&](const auto& to, const auto& from) {
                 host_.all_to_all_single(to, from, output_splits, input_splits);
               });
  }

 private:
  /// As NCCL's, its future is done at once, and holds an event.
  struct Enqueued final : c10d::Work {
    explicit Enqueued(const at::Tensor& result)
        : future(c10::make_intrusive<c10::ivalue::Future>(
              c10::ListType::ofTensors(), std::vector{result.device()})) {
      future->markCompleted(Tensors{result});
    }
    bool isCompleted() override { return true; }
    bool wait(std::chrono::milliseconds /*timeout*/) override {
      future->wait();
      return true;
    }
    c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
      return future;
    }
    c10::intrusive_ptr<c10::ivalue::Future> future;
  };

  static std::string named(const std::string& name, ReduceOp op) {
    return op.kind == ReduceOp::kAvg ? name + " avg" : name;
  }

  static ReduceOp checked(const c10d::ReduceOp& op, const at::Tensor& x) {
    TORCH_CHECK(op.op_ <= c10d::ReduceOp::MAX && !x.is_complex() &&
                    x.scalar_type() != at::kShort &&
                    x.scalar_type() != at::kBool,
                "NCCL has no such reduction");
    return detail::from_c10d(op);
  }

  at::Tensor reduced(const at::Tensor& own, ReduceOp op) const {
    const at::Tensor terms = own.new_empty({size_, own.numel()});
    host_.all_gather_single(terms, own.contiguous());
    if (op.kind == ReduceOp::kAvg) {
      terms.mul_(own.new_full({}, 1.0 / size_));
    }
    at::Tensor result = terms[0];
    for (int rank = 1; rank < size_; ++rank) {
      result = op.kind == ReduceOp::kMax       ? result.fmax(terms[rank])
               : op.kind == ReduceOp::kMin     ? result.fmin(terms[rank])
               : op.kind == ReduceOp::kProduct ? result.mul(terms[rank])
                                               : result.add(terms[rank]);
    }
    return result.view(own.sizes());
  }

  /// NCCL lets a part overlap the whole only at the rank's own place.
  void check_in_place(const at::Tensor& whole, const at::Tensor& part) const {
    const auto offset = reinterpret_cast<std::uintptr_t>(part.data_ptr()) -
                        reinterpret_cast<std::uintptr_t>(whole.data_ptr());
    TORCH_CHECK(offset >= whole.nbytes() || offset == rank_ * part.nbytes());
  }

  Handle run(const std::string& name, const at::Tensor& output,
             const at::Tensor& input, const auto& collective) {
    TORCH_CHECK(!output.is_cpu() && input.device() == output.device() &&
                    output.is_non_overlapping_and_dense() &&
                    input.is_non_overlapping_and_dense(),
                "NCCL takes tensors without gaps, on one GPU");
    TORCH_CHECK(gpu_.value_or(output.device()) == output.device(),
                "NCCL has this rank on ", *gpu_, ", not on ", output.device());
    gpu_ = output.device();
    ++launches_;
    calls.push_back(name);
    const detail::Mark start(detail::current_stream(output.device()));
    const c10::StreamGuard guard(streams_.on(output.device()));
    start.join();
    const InKernel in_kernel;
    const at::Tensor result = output.cpu();
    collective(result, input.cpu());
    output.copy_(result);
    // As NCCL does, this looks after the memory if nobody waits.
    detail::record_use(input, guard.current_stream());
    detail::record_use(output, guard.current_stream());
    return c10::make_intrusive<Enqueued>(output);
  }

  Group host_;
  std::optional<c10::Device> gpu_;
  std::uint64_t launches_ = 0;
  detail::SideStreams streams_;
};

}  // namespace costep::sim
