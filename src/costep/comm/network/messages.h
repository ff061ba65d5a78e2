#pragma once

#include "costep/comm/backend.h"
#include "costep/comm/network/c10d_versions.h"

namespace costep::detail {

/// Starts a send or a receive through `group`. The receiver compares the two
/// sides before it takes any data. `is_gloo` says that a receive may have more
/// room than its message needs.
void start_message(const c10::intrusive_ptr<c10d::ProcessGroup>& group,
                   bool is_gloo, Transfer transfer);

}  // namespace costep::detail
