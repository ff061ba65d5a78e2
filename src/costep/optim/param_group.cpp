#include "costep/optim/param_group.h"

#include "costep/error.h"

namespace costep {
namespace {

/// Removes the option `name` from `options` and returns it, if it is there.
template <class T>
std::optional<T> take(OptionMap& options, const char* name, const char* kind) {
  const auto node = options.extract(name);
  if (node.empty()) {
    return std::nullopt;
  }
  if (!std::holds_alternative<T>(node.mapped())) {
    detail::refuse(name, " must be ", kind);
  }
  return std::get<T>(node.mapped());
}

}  // namespace

OptionMap ParamGroup::options() const {
  OptionMap options = rule.options();
  if (max_grad_norm) {
    options.emplace("max_grad_norm", *max_grad_norm);
  }
  if (master_weights) {
    options.emplace("master_weights", true);
  }
  return options;
}

void ParamGroup::set_options(const OptionMap& changes) {
  OptionMap rest = changes;
  const auto norm = take<double>(rest, "max_grad_norm", "a number");
  const auto master = take<bool>(rest, "master_weights", "a flag");
  detail::check_max_grad_norm(norm);
  rule = rule.with(rest);
  max_grad_norm = norm ? norm : max_grad_norm;
  master_weights = master.value_or(master_weights);
}

namespace detail {

void check_max_grad_norm(std::optional<double> max_grad_norm) {
  if (max_grad_norm && !(*max_grad_norm > 0)) {
    refuse("max_grad_norm must be above 0, but is ", *max_grad_norm);
  }
}

void check_param(const at::Tensor& param, std::size_t index) {
  if (!param.defined()) {
    refuse("parameter ", index, " is an undefined tensor");
  }
  if (!param.is_leaf()) {
    refuse("parameter ", index,
           " is a non-leaf tensor, which cannot be optimized; detach it");
  }
  if (param.layout() != at::kStrided || param.is_nested()) {
    refuse("parameter ", index,
           " is sparse or nested, but parameters must be dense");
  }
}

}  // namespace detail
}  // namespace costep
