#pragma once

// Saving and loading, on any number of ranks.

#include "costep/checkpoint/checkpoint.h"
#include "costep/comm.h"
