#pragma once

#include <string>
#include <unordered_set>
#include <vector>

#include "costep/comm/group.h"

namespace costep::detail {

/// Refuses, on every rank alike, unless all ranks pass the same lines. The
/// error starts with `problem` and quotes the first line that differs.
void require_agreement(const Group& group, const char* problem,
                       const std::vector<std::string>& lines);

/// Each rank's number, in rank order.
std::vector<std::int64_t> gather_numbers(const Group& group, std::int64_t own);

/// Whether all ranks pass the same number. It is also a barrier.
bool all_equal(const Group& group, std::uint64_t number);

/// The keys that all ranks pass. Each rank's keys must be distinct and not 0.
std::unordered_set<std::int64_t> common_keys(const Group& group,
                                             std::vector<std::int64_t> own);

}  // namespace costep::detail
