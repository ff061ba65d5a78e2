#pragma once

// Group, spawn and the differentiable collectives.

#include "costep/comm/functional.h"  // IWYU pragma: export
#include "costep/comm/group.h"  // IWYU pragma: export
#include "costep/comm/spawn.h"  // IWYU pragma: export
