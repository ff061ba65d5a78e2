#pragma once

// Optimizer, the built-in rules, schedules and updates in backward.

#include "costep/optim/in_backward.h"  // IWYU pragma: export
#include "costep/optim/lr_scheduler.h"  // IWYU pragma: export
#include "costep/optim/optimizer.h"  // IWYU pragma: export
