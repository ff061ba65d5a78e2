// A c10d process group as a Group.

#include "costep/comm/c10d/torch_backend.h"
#include "costep/comm/group_state.h"
#include "costep/comm/network/backends.h"
#include "costep/comm/network/c10d_backend.h"

namespace costep {
namespace {

/// What a process group has for each kind of memory; either may be null.
struct Backends {
  c10::intrusive_ptr<c10d::Backend> cpu;
  c10::intrusive_ptr<c10d::Backend> gpu;
  c10::DeviceType gpu_type = at::kCPU;

  explicit Backends(c10d::ProcessGroup& group) {
    for (const c10::Device device : group.getDeviceTypes()) {
      if (device.is_cpu()) {
        cpu = group.getBackend(at::kCPU);
      } else {
        gpu_type = device.type();
        gpu = group.getBackend(gpu_type);
      }
    }
  }

  bool has_nccl() const {
    return gpu && gpu->getBackendName().starts_with("nccl");
  }
};

Group over_host_backend(const c10::intrusive_ptr<c10d::ProcessGroup>& group,
                        const Backends& theirs, GroupOptions options) {
  // Without a back end for the CPU, its tensors have to pass through a GPU.
  std::optional<c10::Device> via;
  if (!theirs.cpu && theirs.gpu) {
    via = group->getBoundDeviceId();
    via = via ? via : detail::current_device(theirs.gpu_type);
  }
  options = detail::resolve(std::move(options));
  options.gloo_only |= !via;  // subgroups stay off shared memory if this does
  const int rank = group->getRank();
  const int size = group->getSize();
  std::unique_ptr<detail::Backend> backend =
      std::make_unique<detail::C10dBackend>(group, /*own_gloo=*/false, via);
  auto routes = detail::Routes::through(*backend, rank, size);
  backend = detail::make_checked(std::move(backend), std::move(routes));
  std::optional<detail::Store> store;
  if (group->getStore()) {
    store = detail::Store(group->getStore()).under("costep");
  }
  return Group(std::make_shared<detail::GroupState>(
      rank, size, std::move(backend), store, std::move(options)));
}

}  // namespace

std::chrono::milliseconds detail::timeout_of(c10d::ProcessGroup& group) {
  const Backends theirs(group);
  const auto& backend = theirs.cpu ? theirs.cpu : theirs.gpu;
  const std::string name = backend ? backend->getBackendName() : "";
  return name == "gloo" || name == "costep" || name == "nccl"
             ? backend->getBackendOptions()->timeout
             : GroupOptions().timeout;
}

Group Group::from_c10d(const c10::intrusive_ptr<c10d::ProcessGroup>& group,
                       const GroupOptions& options) {
  if (!group) {
    detail::refuse("from_c10d: the process group is null");
  }
  const Backends theirs(*group);
  Group result = detail::group_behind(theirs.cpu.get());
  if (!result.is_member()) {
    result = detail::group_behind(theirs.cpu ? nullptr : theirs.gpu.get());
  }
  if (!result.is_member()) {
    result = over_host_backend(group, theirs, options);
  }
  if (theirs.has_nccl() && result.state().direct() == nullptr) {
    result.state().attach(detail::make_gpu_backend(theirs.gpu, std::nullopt),
                          options.gpu_backend);
  }
  return result;
}

}  // namespace costep
