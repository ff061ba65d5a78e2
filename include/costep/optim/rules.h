#pragma once

// The built-in rules.

#include "costep/optim/any_rule.h"
#include "costep/rules/adadelta.h"
#include "costep/rules/adafactor.h"
#include "costep/rules/adagrad.h"
#include "costep/rules/adam.h"
#include "costep/rules/adamax.h"
#include "costep/rules/asgd.h"
#include "costep/rules/muon.h"
#include "costep/rules/nadam.h"
#include "costep/rules/radam.h"
#include "costep/rules/rmsprop.h"
#include "costep/rules/rprop.h"
#include "costep/rules/sgd.h"
#include "costep/rules/sparse_adam.h"

namespace costep::detail {

using RulePtr = std::shared_ptr<const ErasedRule>;

// Their kernels are in the library, so no other file compiles them again.
extern template RulePtr erase_rule(const Adadelta&);
extern template RulePtr erase_rule(const Adafactor&);
extern template RulePtr erase_rule(const Adagrad&);
extern template RulePtr erase_rule(const Adam&);
extern template RulePtr erase_rule(const Adamax&);
extern template RulePtr erase_rule(const AdamW&);
extern template RulePtr erase_rule(const ASGD&);
extern template RulePtr erase_rule(const Muon&);
extern template RulePtr erase_rule(const NAdam&);
extern template RulePtr erase_rule(const RAdam&);
extern template RulePtr erase_rule(const RMSprop&);
extern template RulePtr erase_rule(const Rprop&);
extern template RulePtr erase_rule(const SGD&);
extern template RulePtr erase_rule(const SparseAdam&);

}  // namespace costep::detail
