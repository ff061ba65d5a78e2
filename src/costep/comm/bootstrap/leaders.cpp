#include "costep/comm/bootstrap/leaders.h"

#include <ATen/ops/from_blob.h>

#include <algorithm>

#include "costep/comm/bootstrap/host.h"
#include "costep/comm/group_state.h"

namespace costep::detail {

std::vector<int> host_leaders(const Group& group) {
  std::uint64_t own = std::hash<std::string>{}(host_identity() + "\n" +
                                               state_of(group).options.host);
  std::vector<std::uint64_t> hosts(group.size());
  group.all_gather_single(
      at::from_blob(hosts.data(), {group.size()}, at::kLong),
      at::from_blob(&own, {1}, at::kLong));
  std::vector<int> leaders(hosts.size());
  std::ranges::transform(hosts, leaders.begin(), [&](std::uint64_t host) {
    return static_cast<int>(std::ranges::find(hosts, host) - hosts.begin());
  });
  return leaders;
}

}  // namespace costep::detail
