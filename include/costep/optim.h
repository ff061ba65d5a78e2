#pragma once

// Optimizer, the built-in rules, schedules and updates in backward.

#include "costep/error.h"
#include "costep/optim/in_backward.h"
#include "costep/optim/lr_scheduler.h"
#include "costep/optim/optimizer.h"
#include "costep/version.h"
