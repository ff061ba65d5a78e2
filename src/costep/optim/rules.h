#pragma once

// The built-in rules.

#include "costep/kernels/rules/adadelta.h"
#include "costep/kernels/rules/adagrad.h"
#include "costep/kernels/rules/adam.h"
#include "costep/kernels/rules/adamax.h"
#include "costep/kernels/rules/nadam.h"
#include "costep/kernels/rules/radam.h"
#include "costep/kernels/rules/rmsprop.h"
#include "costep/kernels/rules/rprop.h"
#include "costep/kernels/rules/sgd.h"
#include "costep/kernels/rules/sparse_adam.h"
#include "costep/optim/any_rule.h"

namespace costep::detail {

using RulePtr = std::shared_ptr<const ErasedRule>;

// Their kernels are in the library, so no other file compiles them again.
extern template RulePtr erase_rule(const Adadelta&);
extern template RulePtr erase_rule(const Adagrad&);
extern template RulePtr erase_rule(const Adam&);
extern template RulePtr erase_rule(const Adamax&);
extern template RulePtr erase_rule(const AdamW&);
extern template RulePtr erase_rule(const NAdam&);
extern template RulePtr erase_rule(const RAdam&);
extern template RulePtr erase_rule(const RMSprop&);
extern template RulePtr erase_rule(const Rprop&);
extern template RulePtr erase_rule(const SGD&);
extern template RulePtr erase_rule(const SparseAdam&);

}  // namespace costep::detail
