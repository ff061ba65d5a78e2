#pragma once

// Post-local SGD, hierarchical averaging and DiLoCo.

#include "costep/parallel.h"  // IWYU pragma: export
#include "costep/parallel/averaging/diloco.h"  // IWYU pragma: export
#include "costep/parallel/averaging/post_local_sgd.h"  // IWYU pragma: export
