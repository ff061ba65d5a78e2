#pragma once

// Lets a rule of your own stand wherever a built-in one does. It compiles the
// rule's kernels for every instruction set and storage format, which takes
// seconds, so include it in one source file. See docs/optimizers.md.

#include "costep/kernels/rule.h"
#include "costep/optim.h"
#include "costep/optim/custom_rule.h"
