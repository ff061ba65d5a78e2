// Collectives on GPU memory, through a c10d back end that behaves as NCCL does.
// A call only enqueues: its work follows the current stream, which then waits.

#include <ATen/DeviceAccelerator.h>

#include <bit>
#include <thread>

#include "costep/comm/group_state.h"
#include "costep/comm/network/backends.h"
#include "costep/comm/network/c10d_backend.h"
#include "costep/comm/network/row.h"

namespace costep::detail {
namespace {

c10d::ReduceOp operation_of(const Call& call) {
  const ReduceOp::Kind kind = call.signature.reduce;
  // The factor of a premultiplied sum is in the operands already.
  return static_cast<c10d::ReduceOp::RedOpType>(
      kind == ReduceOp::kPremulSum ? ReduceOp::kSum : kind);
}

at::ScalarType number_of(const Call& call) {
  return c10::toRealValueType(call.signature.dtype);
}

/// NCCL averages by multiplying with 1/N, rounded to the tensor's type. In half
/// precision that is off by up to 0.4%, always in one direction. There we scale
/// by a power of two, which is exact and prevents overflow, sum, and divide by
/// the rest.
class Reducing {
 public:
  explicit Reducing(const Call& call) : operation(operation_of(call)) {
    const auto ranks = static_cast<unsigned>(call.group_size);
    if (call.signature.reduce == ReduceOp::kAvg &&
        c10::elementSize(number_of(call)) < 4 && !std::has_single_bit(ranks)) {
      operation = c10d::ReduceOp::SUM;
      before_ = 1.0 / std::bit_ceil(ranks);
      divisor_ = before_ * ranks;
    }
  }

  /// What to send for `input`, which only with `in_place` may change.
  at::Tensor prepared(const at::Tensor& input, bool in_place) const {
    return before_ == 1 ? input
           : in_place   ? input.mul_(before_)
                        : input.mul(before_);
  }

  void finish(const at::Tensor& output) const {
    if (divisor_ != 1) {
      output.div_(divisor_);
    }
  }

  c10d::ReduceOp operation;

 private:
  double before_ = 1;
  double divisor_ = 1;
};

class DirectBackend final : public Backend {
 public:
  DirectBackend(const c10::intrusive_ptr<c10d::Backend>& backend,
                std::optional<Store> store)
      : backend_(backend),
        group_(c10::make_intrusive<c10d::ProcessGroup>(
            nullptr, backend->getRank(), backend->getSize())),
        store_(std::move(store)),
        owned_(store_.has_value()) {
    group_->setBoundDeviceId(backend->getBoundDeviceId());
    group_->setBackend(*at::accelerator::getAccelerator(/*checked=*/true),
                       c10d::ProcessGroup::NCCL, backend);
    group_->setDefaultBackend(c10d::ProcessGroup::NCCL);
  }

  /// NCCL's own destructor aborts what is in flight, and leaves garbage in the
  /// outputs. A back end that others hold is theirs to shut down.
  ~DirectBackend() override {
    if (std::uncaught_exceptions() > 0) {
      abort("");  // the peers may never make the calls that it waits for
    }
    try {
      // NCCL's timeout bounds this wait.
      while (owned_ && last_ && !last_->isCompleted()) {
        std::this_thread::sleep_for(std::chrono::microseconds(100));
      }
      group_.reset();
      if (owned_ && backend_.use_count() == 1) {
        end_communicator(*backend_, store_.value());
      }
    } catch (const std::exception&) {
      return;  // it has failed, and has nothing left to finish
    }
  }

  std::string_view name() const override { return "nccl"; }

  void broadcast(Call& /*call*/, const Piece& data, int root) override {
    if (data.bytes > 0) {
      std::vector tensors{tensor_of(data)};
      enqueue([&] { return group_->broadcast(tensors, {.rootRank = root}); });
    }
  }

  void all_reduce(Call& call, const Piece& data) override {
    if (data.bytes > 0) {
      const Reducing how(call);
      std::vector tensors{how.prepared(tensor_of(data, number_of(call)), true)};
      enqueue([&] { return group_->allreduce(tensors, {how.operation}); });
      how.finish(tensors[0]);
    }
  }

  // Pieces of different sizes are padded, so that one collective moves them.
  void all_gather(Call& call, Pieces outputs, const Piece& input) override {
    if (longest_of(outputs) == 0) {
      return;
    }
    const Row row(outputs, call.device, longest_of(outputs));
    const Piece own = row.place(group_->getRank());
    copy_into(own.window(0, input.bytes), input);
    at::Tensor all = row.tensor();
    at::Tensor sent = tensor_of(own);
    enqueue([&] {
      return std::invoke(kAllGatherSingle, *group_, all, sent,
                         c10d::AllgatherOptions{});
    });
    row.unpack();
  }

  void reduce_scatter(Call& call, const Piece& output, Pieces inputs) override {
    const std::int64_t longest = longest_of(inputs);
    if (longest == 0) {
      return;
    }
    const Reducing how(call);
    if (const int root = call.signature.root; root >= 0) {
      // The root's input is its output, and NCCL leaves the others alone.
      const bool is_root = root == group_->getRank();
      std::vector tensors{
          how.prepared(tensor_of(inputs[root], number_of(call)), is_root)};
      enqueue([&] { return group_->reduce(tensors, {how.operation, root}); });
      if (is_root) {
        how.finish(tensors[0]);
      }
      return;
    }
    const Row sent(inputs, call.device, longest);
    const Row received({&output, 1}, call.device, longest);
    sent.pack();
    at::Tensor all = how.prepared(sent.tensor(number_of(call)), false);
    at::Tensor own = received.tensor(number_of(call));
    enqueue([&] {
      return std::invoke(kReduceScatterSingle, *group_, own, all,
                         c10d::ReduceScatterOptions{how.operation});
    });
    how.finish(own);
    received.unpack();
  }

  void all_to_all(Call& call, Pieces outputs, Pieces inputs) override {
    const Row received(outputs, call.device);
    const Row sent(inputs, call.device);
    sent.pack();
    at::Tensor to = received.tensor();
    at::Tensor from = sent.tensor();
    std::vector<std::int64_t> to_splits = received.splits();
    std::vector<std::int64_t> from_splits = sent.splits();
    enqueue([&] {
      return std::invoke(kAllToAllSingle, *group_, to, from, to_splits,
                         from_splits, c10d::AllToAllOptions{});
    });
    received.unpack();
  }

  void barrier(Call& /*call*/) override {
    TORCH_INTERNAL_ASSERT(false, "barriers are the host's");
  }
  void start(Transfer /*transfer*/, Completion& /*completion*/) override {
    TORCH_INTERNAL_ASSERT(false, "messages pass through the host");
  }

  void abort(const std::string& /*reason*/) noexcept override {
    try {
      if (owned_.exchange(false)) {
        group_->abort();  // ends the kernels that wait for a peer
      }
    } catch (const std::exception&) {
      return;  // it had failed already
    }
  }

 private:
  void enqueue(const auto& launch) {
    try {
      last_ = launch();
      if (last_) {
        last_->wait();
      }
    } catch (const std::exception& error) {
      throw failure_of(error);
    }
  }

  c10::intrusive_ptr<c10d::Backend> backend_;
  c10::intrusive_ptr<c10d::ProcessGroup> group_;
  c10::intrusive_ptr<c10d::Work> last_;
  std::optional<Store> store_;
  std::atomic<bool> owned_;
};

}  // namespace

bool gpu_backend_reduces(ReduceOp::Kind kind, c10::ScalarType dtype) {
  const kernels::Combine combine = combine_of(kind);
  if (combine == kernels::Combine::kSum) {
    dtype = c10::toRealValueType(dtype);
  }
  constexpr std::array kTypes{at::kFloat, at::kDouble, at::kHalf, at::kBFloat16,
                              at::kInt,   at::kLong,   at::kChar, at::kByte};
  return combine <= kernels::Combine::kMax &&
         std::ranges::count(kTypes, dtype) > 0;
}

std::unique_ptr<Backend> make_gpu_backend(
    const c10::intrusive_ptr<c10d::Backend>& backend,
    std::optional<Store> store) {
  return std::make_unique<DirectBackend>(backend, std::move(store));
}

// A shutdown waits for the peers' shutdowns, and an abort could cut off what
// they still need. So the ranks agree on one of the two.
void end_communicator(c10d::Backend& backend, const Store& store) {
  const Interrupt none;
  Deadline deadline(std::chrono::seconds(2), none);
  std::string verdict = "abort";
  try {
    store.set(c10::str("ends/", backend.getRank()), "yes", deadline);
    int come = 0;
    const auto is_decided = [&] {
      while (come < backend.getSize() &&
             store.peek(c10::str("ends/", come), deadline)) {
        ++come;
      }
      return come == backend.getSize() || store.peek("end", deadline);
    };
    poll_until(is_decided, deadline);
    verdict = store.claim(
        "end", come == backend.getSize() ? "shutdown" : "abort", deadline);
  } catch (const CommError&) {
    verdict = "abort";  // the store has gone with its rank
  }
  verdict == "shutdown" ? backend.shutdown() : backend.abort();
}

void connect_gpus(GroupState& group) {
  const auto backend = group.options.gpu_backend(
      group.store->under("gpu").unwrap(), group.rank, group.size,
      c10d_timeout(group.options.timeout));
  if (!backend) {
    refuse("the group's gpu_backend has returned null");
  }
  group.attach(make_gpu_backend(backend, group.store->under("gpu")),
               group.options.gpu_backend);
}

}  // namespace costep::detail
