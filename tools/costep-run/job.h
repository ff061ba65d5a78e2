#pragma once

#include <optional>

namespace costep::launcher {

/// Runs `ranks` copies of the null-terminated `command`, and returns the exit
/// status of the first that fails, or 0. With `respawns`, a failure leaves the
/// others running, and that many are replaced.
int run_job(int ranks, std::optional<int> respawns, char** command);

}  // namespace costep::launcher
