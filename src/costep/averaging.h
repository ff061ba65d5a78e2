#pragma once

// Post-local SGD, hierarchical averaging and DiLoCo.

#include "costep/parallel.h"
#include "costep/parallel/averaging/diloco.h"
#include "costep/parallel/averaging/post_local_sgd.h"
