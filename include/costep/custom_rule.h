#pragma once

// Lets a rule of your own stand wherever a built-in one does. It compiles the
// rule's kernels for every instruction set and storage format, which takes
// seconds, so include it in one source file. See docs/optimizers.md.

#include "costep/detail/optim/rule_model.h"
#include "costep/optim.h"
#include "costep/rules/rule.h"
#include "costep/rules/tensor_rule.h"
