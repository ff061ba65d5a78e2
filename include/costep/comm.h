#pragma once

// Group, spawn and the differentiable collectives.

#include "costep/comm/functional.h"
#include "costep/comm/group.h"
#include "costep/comm/spawn.h"
#include "costep/error.h"
#include "costep/version.h"
