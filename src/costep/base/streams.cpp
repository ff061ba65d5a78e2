#include "costep/base/streams.h"

#include <ATen/DeviceAccelerator.h>
#include <c10/util/ScopeExit.h>

#include "costep/base/torch_private.h"
#include "costep/error.h"

namespace costep::detail {
namespace {

using torch_private::VirtualGuardImpl;

thread_local bool adrift = false;

}  // namespace

bool is_gpu(c10::Device device) {
  return !device.is_cpu() && at::accelerator::isAccelerator(device.type());
}

c10::Device current_device(c10::DeviceType type) {
  return VirtualGuardImpl(type).getDevice();
}

c10::Stream current_stream(c10::Device device) {
  return VirtualGuardImpl(device.type()).getStream(device);
}

void record_use(const at::Tensor& tensor, c10::Stream stream) {
  if (tensor.is_sparse()) {
    record_use(tensor._indices(), stream);
    record_use(tensor._values(), stream);
  } else if (tensor.has_storage()) {
    VirtualGuardImpl(stream.device_type())
        .recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
  }
}

at::Tensor empty_pinned(at::IntArrayRef sizes, at::ScalarType dtype) {
  return torch_private::empty_cpu(sizes, dtype, /*pin_memory=*/true);
}

Mark::Mark(c10::Stream stream) : stream_(stream), event_(stream.device_type()) {
  event_.record(stream);
}

void Mark::join() const {
  if (const c10::Stream own = current_stream(stream_.device());
      own != stream_) {
    event_.block(own);
  }
}

c10::Stream SideStreams::on(c10::Device device) {
  const std::scoped_lock lock(mutex_);
  auto side = sides_.find(device);
  if (side == sides_.end()) {
    // Other ranks wait for this work, so it goes ahead of computation.
    const c10::Stream stream =
        VirtualGuardImpl(device.type())
            .getStreamFromGlobalPool(device, /*isHighPriority=*/true);
    side = sides_.emplace(device, Side{stream}).first;
  }
  return side->second.stream;
}

std::shared_ptr<const Mark> SideStreams::mark(c10::Device device) {
  const std::scoped_lock lock(mutex_);
  Side& side = sides_.at(device);
  return side.last = std::make_shared<const Mark>(side.stream);
}

void SideStreams::join(c10::Device device) {
  const std::scoped_lock lock(mutex_);
  if (const auto side = sides_.find(device);
      side != sides_.end() && side->second.last) {
    side->second.last->join();
  }
}

Detour::Detour(SideStreams& sides, at::TensorList tensors) : sides_(&sides) {
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.defined() || !is_gpu(tensor.device())) {
      continue;
    }
    if (uses_gpu() && tensor.device() != tensors_[0].device()) {
      refuse("an asynchronous call uses one GPU, but has tensors on ",
             tensors_[0].device(), " and ", tensor.device());
    }
    tensors_.push_back(tensor);
  }
  if (uses_gpu()) {
    origin_ = current_stream(tensors_[0].device());
    start_ = std::make_shared<const Mark>(*origin_);
  }
}

std::shared_ptr<const Mark> Detour::run(c10::OptionalStreamGuard& guard,
                                        c10::function_ref<void()> job) {
  const auto restore = c10::make_scope_exit([this, outer = adrift] {
    adrift = outer;
    tensors_.clear();
  });
  if (!uses_gpu()) {
    adrift = true;
    job();
    return nullptr;
  }
  const c10::Stream side = sides_->on(origin_->device());
  guard.reset_stream(side);
  start_->join();
  for (const at::Tensor& tensor : tensors_) {
    record_use(tensor, side);
  }
  job();
  for (const at::Tensor& tensor : tensors_) {
    if (tensor.is_sparse()) {  // its new memory is the side stream's
      record_use(tensor, *origin_);
    }
  }
  return sides_->mark(origin_->device());
}

bool Detour::is_adrift() { return adrift; }

}  // namespace costep::detail
