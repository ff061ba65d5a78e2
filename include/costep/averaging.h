#pragma once

// Post-local SGD, hierarchical averaging and DiLoCo.

#include "costep/averaging/diloco.h"
#include "costep/averaging/post_local_sgd.h"
#include "costep/parallel.h"
