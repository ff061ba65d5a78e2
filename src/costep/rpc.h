#pragma once

// Remote calls, references and modules, distributed autograd and
// DistributedOptimizer.

#include "costep/comm.h"  // IWYU pragma: export
#include "costep/optim.h"  // IWYU pragma: export
#include "costep/rpc/distributed_optimizer.h"  // IWYU pragma: export
#include "costep/rpc/remote_module.h"  // IWYU pragma: export
