#pragma once

// DistributedDataParallel, ZeroRedundancyOptimizer and GradScaler.

#include "costep/comm.h"
#include "costep/optim.h"
#include "costep/parallel/data_parallel.h"
#include "costep/parallel/grad_scaler.h"
#include "costep/parallel/zero.h"
