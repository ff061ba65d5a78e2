#pragma once

namespace costep::launcher {

/// Runs `ranks` copies of the null-terminated `command`, and returns the exit
/// status of the first that fails, or 0.
int run_job(int ranks, char** command);

}  // namespace costep::launcher
