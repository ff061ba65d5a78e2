#pragma once

#include <vector>

#include "costep/comm/group.h"

namespace costep::detail {

/// For each rank of `group`, the first rank on its host. Every rank calls this.
std::vector<int> host_leaders(const Group& group);

}  // namespace costep::detail
