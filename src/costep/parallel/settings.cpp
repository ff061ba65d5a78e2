#include "costep/parallel/settings.h"

#include <c10/util/hash.h>

#include <iomanip>
#include <sstream>

#include "costep/parallel/agreement.h"

namespace costep::detail {
namespace {

/// Calls `visit(group, name, number)` for all that decides an update.
void for_each_setting(const OptimizerCore& core, const StepOptions& options,
                      const auto& visit) {
  for (int g = 0; g < std::ssize(core.groups); ++g) {
    for (const auto& [name, value] : core.groups[g].options()) {
      if (const auto* pair = std::get_if<std::array<double, 2>>(&value)) {
        visit(g, name, (*pair)[0]);
        visit(g, name, (*pair)[1]);
      } else {
        visit(g, name,
              std::holds_alternative<bool>(value)
                  ? static_cast<double>(std::get<bool>(value))
                  : std::get<double>(value));
      }
    }
  }
  visit(-1, "grad_scale", options.grad_scale);
  visit(-1, "loss_scale", options.loss_scale.value_or(0));
  visit(-1, "grad_norm", options.grad_norm.value_or(-1));
}

}  // namespace

std::uint64_t fingerprint(const OptimizerCore& core,
                          const StepOptions& options) {
  std::size_t hash = 0;
  for_each_setting(core, options, [&](int, const auto&, double number) {
    hash = c10::hash_combine(hash, std::hash<double>{}(number));
  });
  return hash;
}

void meet(const Group& channel, const OptimizerCore& core,
          const StepOptions& options, double history) {
  if (all_equal(channel, c10::hash_combine(fingerprint(core, options),
                                           std::hash<double>{}(history)))) {
    return;
  }
  std::vector<std::string> lines;
  for_each_setting(core, options,
                   [&](int group, const auto& name, double number) {
                     std::ostringstream line;
                     line << name << " " << std::setprecision(17) << number
                          << (group < 0 ? "" : c10::str(" in group ", group));
                     lines.push_back(line.str());
                   });
  require_agreement(
      channel, "a fused optimizer needs the same options on every rank", lines);
  refuse(
      "the ranks' optimizers are at different steps; call load_state_dict() on "
      "every rank");
}

}  // namespace costep::detail
