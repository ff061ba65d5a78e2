#pragma once

#include <concepts>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <typeinfo>

#include "costep/detail/kernels/isa.h"
#include "costep/detail/kernels/span.h"
#include "costep/optim/options.h"

namespace costep {

/// An update rule; costep/rules/rule.h and tensor_rule.h give the contracts.
template <class R>
concept UpdateRule = requires(const R& rule) {
  { R::kName } -> std::convertible_to<const char*>;
  { rule.lr } -> std::convertible_to<double>;
  rule.slots();
};

namespace detail {

class TensorNumber;

/// A rule with its type erased. It never changes, so threads can share it.
struct ErasedRule {
  const char* name = nullptr;
  double lr = 0;
  std::array<Slot, kMaxSlots> slots{};        ///< nameless past the rule's last
  std::array<const char*, 2> scalar_names{};  ///< null past the last
  bool is_whole = false;  ///< whether it follows tensor_rule.h
  bool counts_steps = true;
  bool maximize = false;
  Sparse sparse = Sparse::kRefused;
  const std::type_info* type = nullptr;  ///< of the rule itself, for a GPU
  const void* value = nullptr;

  virtual ~ErasedRule() = default;
  virtual OptionMap options() const = 0;
  virtual std::shared_ptr<const ErasedRule> with(
      const OptionMap& changes) const = 0;

  /// The scalars after `step`, given those before it. Step 0 makes the first.
  virtual Scalars advance(Scalars before, double step) const = 0;

  /// The fused update, on the calling thread.
  virtual void update(kernels::Isa isa, kernels::Format format, double scale,
                      std::span<const kernels::Span> spans) const = 0;

  /// The same update in ATen operations.
  virtual void update(const Progress& now, TensorNumber& param,
                      const TensorNumber& grad, TensorNumber* state) const = 0;

  // In place of those two, if `is_whole`.
  virtual void update(std::span<const WholeTensor> batch) const = 0;
  virtual std::optional<Shape> shape(int slot, Extents sizes) const = 0;
  virtual const char* refusal(Extents sizes) const = 0;
  virtual double cost(Extents sizes) const = 0;
};

/// Checks the options of `rule` and erases its type. The library holds this for
/// its own rules; costep/detail/optim/rule_model.h defines it for any other.
template <class Rule>
std::shared_ptr<const ErasedRule> erase_rule(const Rule& rule);

}  // namespace detail

/// Any update rule with valid options. It is a value, and cheap to copy.
class AnyRule {
 public:
  /// Refuses options that are out of range or contradict each other.
  template <UpdateRule Rule>
  AnyRule(const Rule& rule)  // NOLINT(*-explicit-*)
      : rule_(detail::erase_rule(rule)) {}

  /// The built-in rule called `name`, with `options` in place of its defaults.
  static AnyRule named(std::string_view name, const OptionMap& options = {});

  /// The names of the built-in rules.
  static std::vector<std::string_view> names();

  std::string_view name() const { return rule_->name; }
  double lr() const { return rule_->lr; }

  /// Every option of the rule.
  OptionMap options() const { return rule_->options(); }

  /// A copy in which the options in `changes` are replaced.
  AnyRule with(const OptionMap& changes) const {
    return AnyRule(rule_->with(changes));
  }

  /// For placements.
  const detail::ErasedRule& erased() const { return *rule_; }

 private:
  explicit AnyRule(std::shared_ptr<const detail::ErasedRule> rule)
      : rule_(std::move(rule)) {}

  std::shared_ptr<const detail::ErasedRule> rule_;
};

}  // namespace costep
