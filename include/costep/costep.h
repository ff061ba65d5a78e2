#pragma once

// All of costep, except the headers that need another library or are slow to
// compile: custom_rule.h, mpi.h, nccl.h, sync_batch_norm.h and torch_adapter.h.
//
// The headers in this folder are the public ones. Those in its subfolders may
// move in any release, so a program includes none of them.

#include "costep/averaging.h"
#include "costep/checkpoint.h"
#include "costep/elastic.h"
#include "costep/rpc.h"
