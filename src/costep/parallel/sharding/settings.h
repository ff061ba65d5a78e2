#pragma once

// An update's settings are its groups' options and its StepOptions.

#include "costep/optim/core.h"
#include "costep/parallel/join/quorum.h"

namespace costep::detail {

/// A hash of the settings.
std::uint64_t fingerprint(std::span<const ParamGroup> groups,
                          const StepOptions& options);

/// Refuses on every rank, naming a setting, unless all have the same.
void require_same_settings(const Group& channel,
                           std::span<const ParamGroup> groups,
                           const StepOptions& options);

/// If some ranks are absent, whose own settings are stale, gives those the
/// root's `options` and returns them its groups. Others get no groups. All
/// ranks call this.
std::vector<ParamGroup> borrow_settings(const Group& channel,
                                        const Quorum& quorum,
                                        std::span<const ParamGroup> groups,
                                        StepOptions& options);

}  // namespace costep::detail
