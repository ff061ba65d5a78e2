#pragma once

// All of costep, except custom_rule.h, nccl.h and torch_adapter.h.
//
// The headers in this folder are the public ones. Those in its subfolders may
// move in any release, so a program includes none of them.

#include "costep/averaging.h"
#include "costep/checkpoint.h"
#include "costep/rpc.h"
