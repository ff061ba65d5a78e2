#pragma once

// Training that goes on when a rank dies or joins.

#include "costep/checkpoint.h"
#include "costep/comm.h"
#include "costep/elastic/batches.h"
#include "costep/elastic/run.h"
