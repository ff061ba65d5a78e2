#pragma once

// Between groups and c10d: the back end that Python knows as "costep".

#include "costep/comm/group.h"

namespace c10d {
class Backend;
struct DistributedBackendOptions;
struct ReduceOp;
}  // namespace c10d

namespace costep::detail {

class HandoffLock;

/// Joins the group that torch.distributed asks for. `world`, if there is one
/// yet, reports members that die meanwhile. Thread ranks may share a `handoff`.
c10::intrusive_ptr<c10d::Backend> connect_backend(
    const c10d::DistributedBackendOptions& request, const Interrupt& interrupt,
    const Group* world, std::shared_ptr<HandoffLock> handoff);

/// A back end for ranks that have joined already.
c10::intrusive_ptr<c10d::Backend> backend_over(const Group& group);

/// The group of a "costep" back end. Of any other, or of null, it is no group.
Group group_behind(const c10d::Backend* backend);

/// The timeout of a c10d group, or the default if its back end is unknown.
std::chrono::milliseconds timeout_of(c10d::ProcessGroup& group);

/// c10d's operation as ours.
ReduceOp from_c10d(const c10d::ReduceOp& op);

}  // namespace costep::detail
