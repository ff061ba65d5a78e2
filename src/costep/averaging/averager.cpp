#include "costep/averaging/averager.h"

#include "costep/averaging/batches.h"
#include "costep/parallel/agreement.h"

namespace costep {
namespace {

using SizeByPeriod = HierarchicalModelAverager::SizeByPeriod;

std::string describe_levels(const SizeByPeriod& sizes) {
  std::vector<std::string> levels;
  for (const auto& [period, size] : sizes) {
    levels.push_back(c10::str(period, ": ", size));
  }
  return c10::str("the group sizes by period {", c10::Join(", ", levels), "}");
}

void check_levels(const SizeByPeriod& sizes, int ranks) {
  if (sizes.empty()) {
    detail::refuse("a hierarchy needs at least one period and group size");
  }
  std::int64_t below = 1;
  for (const auto& [period, size] : sizes) {
    detail::check_period(period);
    if (size < 1 || size % below != 0) {
      detail::refuse(describe_levels(sizes), " do not nest: ", size,
                     " is not a positive multiple of ", below);
    }
    below = size;
  }
  if (below != ranks) {
    detail::refuse(describe_levels(sizes), " end at ", below,
                   ", but the longest period must have all ", ranks, " ranks");
  }
}

}  // namespace

void detail::check_period(std::int64_t period) {
  if (period < 1) {
    refuse("an averaging period must be 1 or more, but is ", period);
  }
}

// Ranks compare their settings before they check them, so that all raise.
ModelAverager::ModelAverager(Group group, std::int64_t warmup_steps,
                             const std::string& schedule)
    : group_(std::move(group)), warmup_steps_(warmup_steps) {
  detail::require_agreement(
      group_, "the ranks' averaging schedules differ",
      {schedule, c10::str("warmup_steps ", warmup_steps)});
  if (warmup_steps < 0) {
    detail::refuse("warmup_steps cannot be negative, but is ", warmup_steps);
  }
}

void ModelAverager::average_parameters(at::TensorList params,
                                       const ExtraTensors& extras) {
  if (is_due()) {
    average(params, extras);
  }
  ++steps_;
}

void ModelAverager::synchronize(at::TensorList params,
                                const ExtraTensors& extras) {
  wait();
  // A frozen parameter may have been trained since the last averaging. As an
  // extra it is averaged only if the ranks differ.
  NamedTensors others = extras.value_or(NamedTensors());
  for (std::size_t i = 0; i < params.size(); ++i) {
    if (params[i].defined() && !params[i].requires_grad()) {
      others.emplace(c10::str("frozen parameter ", i), params[i]);
    }
  }
  costep::average_parameters(params, group_, others);
}

void ModelAverager::set_steps(std::int64_t steps) {
  if (steps < 0) {
    detail::refuse("an averager's step cannot be negative, but is ", steps);
  }
  steps_ = steps;
}

checkpoint::Value ModelAverager::state_dict() const {
  return checkpoint::Value::Dict{{"step", steps()}};
}

void ModelAverager::load_state_dict(const checkpoint::Value& saved) {
  if (saved.find("parameters") != nullptr) {
    detail::refuse(
        "the saved averager has an outer optimizer's state, which this one "
        "would lose; load it into a DiLoCoAverager");
  }
  set_steps(step_in(saved));
}

std::int64_t ModelAverager::step_in(const checkpoint::Value& saved) {
  return saved.as<checkpoint::Value::Dict>().empty()
             ? 0
             : saved.at("step").as<std::int64_t>();
}

void ModelAverager::average(at::TensorList params, const ExtraTensors& extras) {
  detail::average_together(group_, occasion(), detail::trainable(params),
                           extras);
}

std::string ModelAverager::occasion() const {
  return "the averaging of step " + std::to_string(steps_);
}

PeriodicModelAverager::PeriodicModelAverager(std::int64_t period,
                                             std::int64_t warmup_steps,
                                             const Group& group)
    : ModelAverager(group, warmup_steps, c10::str("period ", period)),
      period_(period) {
  detail::check_period(period);
}

bool PeriodicModelAverager::is_due() const {
  return steps() >= warmup_steps() && (steps() - warmup_steps()) % period_ == 0;
}

HierarchicalModelAverager::HierarchicalModelAverager(const SizeByPeriod& sizes,
                                                     std::int64_t warmup_steps,
                                                     const Group& group)
    : ModelAverager(group, warmup_steps, describe_levels(sizes)) {
  check_levels(sizes, group.size());
  for (const auto& [period, size] : sizes) {
    groups_[period] = size == group.size()
                          ? group
                          : group.split(static_cast<int>(group.rank() / size));
  }
}

const Group* HierarchicalModelAverager::due_group() const {
  if (steps() >= warmup_steps()) {
    for (const auto& [period, level] : groups_) {
      if (steps() % period == 0) {
        return &level;
      }
    }
  }
  return nullptr;
}

void HierarchicalModelAverager::average(at::TensorList params,
                                        const ExtraTensors& extras) {
  const Group* level = due_group();  // null on a subclass's own schedule
  detail::average_together(level != nullptr ? *level : group(), occasion(),
                           detail::trainable(params), extras);
}

}  // namespace costep
