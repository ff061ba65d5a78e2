#include "costep/rpc/transport/devices.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <unordered_set>

#include "costep/base/streams.h"
#include "costep/base/torch_private.h"
#include "costep/rpc/error.h"

namespace costep::rpc::detail {
namespace {

using costep::detail::is_gpu;

c10::Device through(const DeviceMap& map, c10::Device device) {
  const auto found = map.find(device);
  return found != map.end() ? found->second : device;
}

at::Tensor on_host(const at::Tensor& tensor) {
  // What cannot travel is left for the transport to refuse.
  if (!is_gpu(tensor.device()) || tensor.is_nested() ||
      tensor.unsafeGetTensorImpl()->is_python_dispatch()) {
    return tensor;
  }
  const at::Tensor values = tensor.detach();
  at::Tensor copy;
  if (tensor.layout() != at::kStrided || tensor.is_quantized()) {
    copy = values.cpu();
  } else {
    copy = costep::detail::empty_pinned(tensor.sizes(), tensor.scalar_type());
    if (tensor.is_non_overlapping_and_dense()) {
      copy.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(),
                                                        tensor.strides());
    }
    copy.copy_(values);
  }
  return copy.set_requires_grad(tensor.requires_grad());
}

/// One stream for each GPU, since the allocator keeps a cache for each stream.
/// It is not from the pool of high priority, where collectives wait for peers.
c10::Stream arrival_stream(c10::Device device) {
  thread_local std::unordered_map<c10::Device, c10::Stream> streams;
  if (!streams.contains(device)) {
    streams.emplace(device, torch_private::VirtualGuardImpl(device.type())
                                .getStreamFromGlobalPool(device));
  }
  return streams.at(device);
}

at::Tensor on_device(const at::Tensor& tensor, c10::Device device) {
  if (device.is_cpu()) {
    return tensor;
  }
  if (!is_gpu(device) || !torch_private::hasDeviceGuardImpl(device.type()) ||
      device.index() >=
          torch_private::VirtualGuardImpl(device.type()).deviceCount()) {
    refuse("a tensor is bound for ", device,
           ", which the receiver lacks; use device_maps, or send tensor.cpu()");
  }
  // A copy on the stream that functions run on would wait for all their work.
  const c10::Stream usual = costep::detail::current_stream(device);
  const bool can_go_aside =
      tensor.layout() == at::kStrided || tensor.is_sparse();
  const c10::StreamGuard guard(can_go_aside ? arrival_stream(device) : usual);
  const at::Tensor copy = tensor.detach().to(device);
  costep::detail::record_use(copy, usual);
  return copy.set_requires_grad(tensor.requires_grad());
}

}  // namespace

Devices::Devices(const AgentOptions& options,
                 const std::vector<WorkerInfo>& workers)
    : there_(workers.size()), back_(workers.size()) {
  for (const auto& [name, map] : options.device_maps) {
    const auto worker = std::ranges::find(workers, name, &WorkerInfo::name);
    if (worker == workers.end()) {
      refuse("device_maps names '", name, "', but no worker has that name");
    }
    there_[worker->id] = map;
    for (const auto& [here, there] : map) {
      back_[worker->id].emplace(there, here);
    }
  }
}

std::optional<Packet> Devices::stage(int peer, const Packet& packet) const {
  const bool maps =
      packet.header.kind == wire::Kind::kRequest && !there_[peer].empty();
  if (packet.tensors.empty() ||
      (!maps && std::ranges::all_of(packet.tensors, &at::Tensor::is_cpu))) {
    return std::nullopt;
  }
  const c10::NoGradGuard no_grad;
  Packet staged = packet;
  for (at::Tensor& tensor : staged.tensors) {
    const c10::Device device = tensor.device();
    staged.places.push_back(
        {maps ? through(there_[peer], device) : device, maps});
    tensor = on_host(tensor);
  }
  return staged;
}

void Devices::land(int peer, Packet& packet) const {
  if (packet.places.empty() && back_[peer].empty()) {
    return;
  }
  try {
    packet.places.resize(packet.tensors.size());
    for (size_t i = 0; i < packet.tensors.size(); ++i) {
      const auto [device, mapped] = packet.places[i];
      packet.tensors[i] = on_device(
          packet.tensors[i], mapped ? device : through(back_[peer], device));
    }
  } catch (const std::exception&) {
    packet.tensors.clear();
    packet.fault = describe(std::current_exception()).message;
  }
}

void check_device_maps(const AgentOptions& options) {
  for (const auto& [name, map] : options.device_maps) {
    std::unordered_set<c10::Device> targets;
    for (const auto& [here, there] : map) {
      for (const c10::Device device : {here, there}) {
        if (device.is_cpu() ? device.has_index()
                            : !is_gpu(device) || !device.has_index()) {
          refuse("the device map for '", name, "' has ", device,
                 ", but takes only cpu and GPUs with an index");
        }
      }
      if (!targets.insert(there).second) {
        refuse("the device map for '", name, "' sends two devices to ", there,
               ", so a reply could not find its way back");
      }
    }
  }
}

}  // namespace costep::rpc::detail
