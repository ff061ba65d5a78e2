#include "costep/parallel/data_parallel.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <unordered_set>

#include "costep/parallel/agreement.h"
#include "costep/parallel/fused_step.h"
#include "costep/parallel/reducer.h"

namespace costep {

NoSync::NoSync(std::shared_ptr<detail::Reducer> reducer)
    : reducer_(std::move(reducer)) {
  reducer_->suspend(1);
}

NoSync::~NoSync() { reducer_->suspend(-1); }

namespace detail {
namespace {

/// The defined tensors, each under the first name that it has.
std::vector<Trainable> distinct(const DataParallel::TensorsByName& tensors) {
  std::vector<Trainable> found;
  std::unordered_set<const void*> seen;
  for (const auto& [name, tensor] : tensors) {
    if (!tensor.defined() ||
        !seen.insert(tensor.unsafeGetTensorImpl()).second) {
      continue;
    }
    if (!tensor.is_cpu() || tensor.layout() != at::kStrided) {
      refuse("DistributedDataParallel takes dense CPU tensors, but '", name,
             "' is a ", tensor.toString());
    }
    found.push_back({name, tensor, dense_strides(tensor)});
  }
  return found;
}

std::string describe(const char* kind, const Trainable& entry) {
  return c10::str(kind, " '", entry.name, "', ", entry.param.scalar_type(),
                  entry.param.sizes(), " with strides ",
                  at::IntArrayRef(entry.strides));
}

std::int64_t cap_in_bytes(double mebibytes) {
  if (!(mebibytes > 0)) {
    refuse("bucket_cap_mb must be above 0, but is ", mebibytes);
  }
  return static_cast<std::int64_t>(std::min(mebibytes, 1e9) * (1 << 20));
}

}  // namespace

DataParallel::DataParallel(const TensorsByName& params,
                           const TensorsByName& buffers, const Group& group,
                           const DataParallelOptions& options) {
  const std::int64_t cap_bytes = cap_in_bytes(options.bucket_cap_mb);
  std::vector<std::string> lines{
      c10::str("buckets of ", cap_bytes, " bytes"),
      options.broadcast_buffers ? "broadcast_buffers" : "no broadcast_buffers"};
  std::vector<at::Tensor> everything;
  std::vector<Trainable> trainables;
  std::vector<Trainable> frozen;
  for (Trainable& entry : distinct(params)) {
    check_param(entry.param, everything.size());
    const bool trains = entry.param.requires_grad();
    lines.push_back(
        describe(trains ? "the parameter" : "the frozen parameter", entry));
    everything.push_back(entry.param.detach());
    (trains ? trainables : frozen).push_back(std::move(entry));
  }
  for (const Trainable& entry : distinct(buffers)) {
    lines.push_back(describe("the buffer", entry));
    everything.push_back(entry.param.detach());
    if (options.broadcast_buffers) {
      buffers_.push_back(entry.param);
    }
  }
  require_agreement(group, "DistributedDataParallel: the ranks' models differ",
                    lines);
  if (trainables.empty()) {
    refuse(
        "DistributedDataParallel: no parameter of the model requires a "
        "gradient");
  }
  reducer_ = std::make_shared<Reducer>(group.duplicate(), std::move(trainables),
                                       std::move(frozen), cap_bytes);
  reducer_->watch();
  for (const at::Tensor& tensor : everything) {
    reducer_->channel().broadcast(tensor, 0);
  }
}

void DataParallel::before_forward() {
  reducer_->settle();
  // Without gradients nothing is sent, so one rank can evaluate alone.
  if (!buffers_.empty() && c10::GradMode::is_enabled() &&
      std::exchange(buffers_sent_at_, reducer_->passes()) !=
          reducer_->passes()) {
    reducer_->channel().broadcast_coalesced(buffers_, 0);
  }
}

void DataParallel::fuse_optimizer(Optimizer& optimizer,
                                  const FuseOptions& options) {
  fuse(reducer_, optimizer.core(), options.in_backward);
}

}  // namespace detail
}  // namespace costep
