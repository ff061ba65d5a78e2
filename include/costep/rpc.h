#pragma once

// Remote calls, references and modules, distributed autograd and
// DistributedOptimizer.

#include "costep/checkpoint.h"
#include "costep/comm.h"
#include "costep/optim.h"
#include "costep/rpc/distributed_optimizer.h"
#include "costep/rpc/remote_module.h"
