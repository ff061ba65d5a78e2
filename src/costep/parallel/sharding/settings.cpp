#include "costep/parallel/sharding/settings.h"

#include <ATen/ops/from_blob.h>
#include <c10/util/hash.h>

#include <iomanip>
#include <sstream>

#include "costep/parallel/agreement.h"

namespace costep::detail {
namespace {

constexpr double kUnset = -1;  // no scale or norm is negative

/// Calls `visit(name, number)` for each number or flag in `options`.
void for_each_option(auto&& options, const auto& visit) {
  for (auto& [name, value] : options) {
    if (auto* pair = std::get_if<std::array<double, 2>>(&value)) {
      visit(name, (*pair)[0]);
      visit(name, (*pair)[1]);
    } else if (auto* flag = std::get_if<bool>(&value)) {
      visit(name, *flag);
    } else {
      visit(name, std::get<double>(value));
    }
  }
}

/// Calls `visit(group, name, number)` for each setting.
void for_each_setting(std::span<const ParamGroup> groups,
                      const StepOptions& options, const auto& visit) {
  for (int g = 0; g < std::ssize(groups); ++g) {
    for_each_option(groups[g].options(), [&](const auto& name, double number) {
      visit(g, name, number);
    });
  }
  visit(-1, "grad_scale", options.grad_scale);
  visit(-1, "loss_scale", options.loss_scale.value_or(kUnset));
  visit(-1, "grad_norm", options.grad_norm.value_or(kUnset));
}

}  // namespace

std::uint64_t fingerprint(std::span<const ParamGroup> groups,
                          const StepOptions& options) {
  std::size_t hash = 0;
  for_each_setting(groups, options, [&](int, const auto&, double number) {
    hash = c10::hash_combine(hash, std::hash<double>{}(number));
  });
  return hash;
}

void require_same_settings(const Group& channel,
                           std::span<const ParamGroup> groups,
                           const StepOptions& options) {
  std::vector<std::string> lines;
  for_each_setting(groups, options,
                   [&](int group, const auto& name, double number) {
                     std::ostringstream line;
                     line << name << " " << std::setprecision(17) << number
                          << (group < 0 ? "" : c10::str(" in group ", group));
                     lines.push_back(line.str());
                   });
  require_agreement(channel,
                    "a sharded optimizer needs the same options on every rank",
                    lines);
}

std::vector<ParamGroup> borrow_settings(const Group& channel,
                                        const Quorum& quorum,
                                        std::span<const ParamGroup> groups,
                                        StepOptions& options) {
  if (quorum.full) {
    return {};
  }
  std::vector<double> numbers;
  for_each_setting(groups, options, [&](int, const auto&, double number) {
    numbers.push_back(number);
  });
  if (!all_equal(channel, numbers.size())) {
    require_same_settings(channel, groups, options);
  }
  channel.broadcast(
      at::from_blob(numbers.data(), {std::ssize(numbers)}, at::kDouble),
      quorum.root);
  if (quorum.here) {
    return {};
  }
  std::vector<ParamGroup> borrowed(groups.begin(), groups.end());
  auto next = numbers.begin();
  for (ParamGroup& group : borrowed) {
    OptionMap taken = group.options();
    for_each_option(taken, [&]<class T>(const auto&, T& number) {
      number = static_cast<T>(*next++);
    });
    group.set_options(taken);
  }
  const auto optional = [](double number) {
    return number == kUnset ? std::nullopt : std::optional(number);
  };
  options.grad_scale = next[0];
  options.loss_scale = optional(next[1]);
  options.grad_norm = optional(next[2]);
  return borrowed;
}

}  // namespace costep::detail
