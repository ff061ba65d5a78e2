#pragma once

#include "costep/comm/backend.h"
#include "costep/comm/bootstrap/store.h"

namespace costep::detail {

/// Shares a segment among `host`, the ranks on this rank's host. `processes`
/// has the process identity of every rank of the group. All of those call this,
/// on whichever host, and either all succeed or all throw.
std::unique_ptr<Backend> join_local(const Store& store, int rank,
                                    const std::vector<int>& host,
                                    const std::vector<std::string>& processes,
                                    std::int64_t chunk_bytes,
                                    Deadline& deadline);

}  // namespace costep::detail
