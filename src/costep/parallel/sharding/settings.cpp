#include "costep/parallel/sharding/settings.h"

#include <ATen/ops/from_blob.h>
#include <c10/util/hash.h>

#include <iomanip>

#include "costep/parallel/agreement.h"

namespace costep::detail {
namespace {

constexpr double kUnset = -1;  // no scale or norm is negative

/// Calls `visit(name, number)` for each number or flag in `options`. A string
/// counts as part of its name.
void for_each_option(auto&& options, const auto& visit) {
  for (auto& [name, value] : options) {
    std::visit(
        [&]<class T>(T& held) {
          if constexpr (std::is_arithmetic_v<T>) {
            visit(name, held);
          } else if constexpr (std::same_as<T, std::string>) {
            double unchanging = 0;
            visit(c10::str(name, " '", held, "'"), unchanging);
          } else if constexpr (std::same_as<T, OptionTuple>) {
            for (std::optional<double>& number : held) {
              double absent = kUnset;
              visit(name, number ? *number : absent);
            }
          } else {
            visit(name, held[0]);
            visit(name, held[1]);
          }
        },
        value);
  }
}

}  // namespace

Settings::Settings(std::span<const ParamGroup> groups,
                   const StepOptions& options,
                   c10::function_ref<bool(const at::Tensor&)> is_replicated)
    : own_(groups),
      options_{options.grad_scale, options.loss_scale, options.grad_norm} {
  check_step_options(options);
  for (int g = 0; g < std::ssize(groups); ++g) {
    if (!is_replicated ||
        std::ranges::any_of(groups[g].params, is_replicated)) {
      common_.push_back(g);
    }
  }
  overflowed_ =
      options.found_inf.defined() && at::Tensor(options.found_inf).is_nonzero();
  if (options.scaler_scale.defined()) {
    options_.grad_scale /= at::Tensor(options.scaler_scale).item<double>();
  }
}

/// Calls `visit(group, name, number)` for each setting.
void Settings::for_each(const auto& visit) const {
  for (const int g : common_) {
    for_each_option(groups()[g].options(), [&](const auto& name, auto value) {
      visit(g, name, static_cast<double>(value));
    });
  }
  visit(-1, "grad_scale", options_.grad_scale);
  visit(-1, "loss_scale", options_.loss_scale.value_or(kUnset));
  visit(-1, "grad_norm", options_.grad_norm.value_or(kUnset));
  visit(-1, "found_inf", overflowed_);
}

std::uint64_t Settings::hash() const {
  std::size_t hash = 0;
  for_each([&](int, std::string_view name, double number) {
    hash = c10::get_hash(hash, name, number);
  });
  return hash;
}

void Settings::require_same(const Group& channel) const {
  std::vector<std::string> lines;
  for_each([&](int group, const auto& name, double number) {
    lines.push_back(c10::str(name, " ", std::setprecision(17), number,
                             group < 0 ? "" : c10::str(" in group ", group)));
  });
  require_agreement(channel,
                    "a sharded optimizer needs the same options on every rank",
                    lines);
}

void Settings::share(const Group& channel, const Quorum& quorum) {
  if (quorum.full) {
    return;
  }
  std::vector<double> numbers;
  for_each([&](int, const auto&, double number) { numbers.push_back(number); });
  if (!all_equal(channel, numbers.size())) {
    require_same(channel);
  }
  channel.broadcast(
      at::from_blob(numbers.data(), {std::ssize(numbers)}, at::kDouble),
      quorum.root);
  if (quorum.here) {
    return;
  }
  borrowed_.assign(own_.begin(), own_.end());
  auto next = numbers.begin();
  for (const int g : common_) {
    ParamGroup& group = borrowed_[g];
    OptionMap taken = group.options();
    for_each_option(taken, [&]<class T>(const auto&, T& number) {
      number = static_cast<T>(*next++);
    });
    group.set_options(taken);
  }
  const auto optional = [](double number) {
    return number == kUnset ? std::nullopt : std::optional(number);
  };
  options_ = {next[0], optional(next[1]), optional(next[2])};
  overflowed_ = next[3] != 0;
}

}  // namespace costep::detail
