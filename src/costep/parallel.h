#pragma once

// DistributedDataParallel, ZeroRedundancyOptimizer and GradScaler.

#include "costep/comm.h"  // IWYU pragma: export
#include "costep/optim.h"  // IWYU pragma: export
#include "costep/parallel/data_parallel.h"  // IWYU pragma: export
#include "costep/parallel/grad_scaler.h"  // IWYU pragma: export
#include "costep/parallel/zero.h"  // IWYU pragma: export
