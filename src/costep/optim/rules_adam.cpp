// Compiles the kernels of the Adam family.

#include "costep/detail/optim/rule_model.h"
#include "costep/optim/rules.h"

namespace costep::detail {

template RulePtr erase_rule(const Adam&);
template RulePtr erase_rule(const Adamax&);
template RulePtr erase_rule(const AdamW&);
template RulePtr erase_rule(const NAdam&);
template RulePtr erase_rule(const RAdam&);
template RulePtr erase_rule(const SparseAdam&);

}  // namespace costep::detail
