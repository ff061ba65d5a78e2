#include "costep/optim/any_rule.h"

#include "costep/error.h"
#include "costep/optim/rules.h"

namespace costep {
namespace {

const std::vector<AnyRule>& built_in_rules() {
  static const std::vector<AnyRule> rules{
      Adadelta{}, Adafactor{}, Adagrad{}, Adam{},      Adamax{},
      AdamW{},    ASGD{},      Muon{},    NAdam{},     RAdam{},
      RMSprop{},  Rprop{},     SGD{},     SparseAdam{}};
  return rules;
}

}  // namespace

AnyRule AnyRule::named(std::string_view name, const OptionMap& options) {
  for (const AnyRule& rule : built_in_rules()) {
    if (rule.name() == name) {
      return rule.with(options);
    }
  }
  detail::refuse("no built-in rule is called '", name, "'; there are ",
                 c10::Join(", ", names()));
}

std::vector<std::string_view> AnyRule::names() {
  std::vector<std::string_view> names;
  for (const AnyRule& rule : built_in_rules()) {
    names.push_back(rule.name());
  }
  return names;
}

}  // namespace costep
