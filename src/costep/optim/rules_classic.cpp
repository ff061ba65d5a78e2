// Compiles the kernels of the rules outside the Adam family.

#include "costep/detail/optim/rule_model.h"
#include "costep/optim/rules.h"
#include "costep/rules/tensor_rule.h"

namespace costep::detail {

template RulePtr erase_rule(const Adadelta&);
template RulePtr erase_rule(const Adafactor&);
template RulePtr erase_rule(const Adagrad&);
template RulePtr erase_rule(const ASGD&);
template RulePtr erase_rule(const Muon&);
template RulePtr erase_rule(const RMSprop&);
template RulePtr erase_rule(const Rprop&);
template RulePtr erase_rule(const SGD&);

}  // namespace costep::detail
