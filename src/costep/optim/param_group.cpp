#include "costep/optim/param_group.h"

#include <algorithm>

#include "costep/error.h"

namespace costep {
namespace {

using NamedDtype = std::pair<std::string_view, at::ScalarType>;
constexpr std::array<NamedDtype, 3> kStateDtypes{{{"float32", at::kFloat},
                                                  {"bfloat16", at::kBFloat16},
                                                  {"int8", at::kChar}}};

/// The entry of kStateDtypes whose `member` is `wanted`.
NamedDtype state_dtype_with(auto member, const auto& wanted) {
  const auto found = std::ranges::find(kStateDtypes, wanted, member);
  if (found == kStateDtypes.end()) {
    detail::refuse("state_dtype must be float32, bfloat16 or int8, but is ",
                   wanted);
  }
  return *found;
}

/// Removes the option `name` from `options` and returns it, if it is there.
template <class T>
std::optional<T> take(OptionMap& options, const char* name, const char* kind) {
  const auto node = options.extract(name);
  if (node.empty()) {
    return std::nullopt;
  }
  if (const auto* whole = std::get_if<std::int64_t>(&node.mapped())) {
    node.mapped() = static_cast<double>(*whole);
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
  if (state_dtype) {
    options.emplace(
        "state_dtype",
        std::string(state_dtype_with(&NamedDtype::second, *state_dtype).first));
  }
  if (stochastic_rounding) {
    options.emplace("stochastic_rounding", true);
  }
  return options;
}

void ParamGroup::set_options(const OptionMap& changes) {
  OptionMap rest = changes;
  ParamGroup next{{},
                  rule,
                  max_grad_norm,
                  master_weights,
                  state_dtype,
                  stochastic_rounding,
                  differentiable};
  if (const auto norm = take<double>(rest, "max_grad_norm", "a number")) {
    next.max_grad_norm = norm;
  }
  if (const auto name = take<std::string>(rest, "state_dtype", "a string")) {
    next.state_dtype.reset();
    if (!name->empty()) {
      next.state_dtype = state_dtype_with(&NamedDtype::first, *name).second;
    }
  }
  next.master_weights =
      take<bool>(rest, "master_weights", "a flag").value_or(master_weights);
  next.stochastic_rounding = take<bool>(rest, "stochastic_rounding", "a flag")
                                 .value_or(stochastic_rounding);
  next.rule = rule.with(rest);
  detail::check_options(next);
  next.params = std::move(params);
  *this = std::move(next);
}

namespace detail {

void check_options(const ParamGroup& group) {
  const ErasedRule& rule = group.rule.erased();
  if (group.max_grad_norm && !(*group.max_grad_norm > 0)) {
    refuse("max_grad_norm must be above 0, but is ", *group.max_grad_norm);
  }
  if (group.state_dtype) {
    state_dtype_with(&NamedDtype::second, *group.state_dtype);
    if (std::ranges::count(rule.slots, Moment::kNone, &Slot::moment) ==
        kMaxSlots) {
      refuse(rule.name, " does not support state_dtype; SGD, Adam, AdamW and ",
             "Muon do");
    }
  }
  if (group.differentiable && rule.is_whole) {
    refuse(rule.name, " does not support differentiable=True");
  }
  if (group.differentiable &&
      (group.max_grad_norm || group.master_weights || may_dither(group))) {
    refuse(
        "differentiable=True does not go with max_grad_norm, master_weights, "
        "state_dtype or stochastic_rounding");
  }
}

void check_shape(const ErasedRule& rule, at::IntArrayRef sizes,
                 std::size_t index) {
  if (const char* refusal = rule.refusal(sizes)) {
    refuse(rule.name, ": parameter ", index, " has shape ", sizes, ", but ",
           refusal);
  }
}

void check_param(const at::Tensor& param, std::size_t index,
                 bool differentiable) {
  if (!param.defined()) {
    refuse("parameter ", index, " is an undefined tensor");
  }
  if (!param.is_leaf() && !differentiable) {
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
